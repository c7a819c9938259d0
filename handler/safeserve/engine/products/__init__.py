"""Faster matrix products for a model's linear layers and its attention."""
