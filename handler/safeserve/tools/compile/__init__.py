"""`safeserve.compile`, which runs in the user's own process, with no engine."""
