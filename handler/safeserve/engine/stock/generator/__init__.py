"""Generators on transformers' own layers."""
