"""Models that generate, a token at a time."""
