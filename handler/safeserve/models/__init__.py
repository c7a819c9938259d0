"""Loads a transformers model and its tokenizer, and turns texts into token ids."""
