"""Encoders in torch: a transformers model with its head, a static table, or the model's own library."""
