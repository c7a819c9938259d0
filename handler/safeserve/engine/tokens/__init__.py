"""Texts to token ids, within the model's bounds."""
