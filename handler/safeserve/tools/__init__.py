"""What the commands and `safeserve.compile` do beside serving."""
