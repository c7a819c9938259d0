"""Models that answer in one forward pass."""
