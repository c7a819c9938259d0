"""A model's config and tokenizer as transformers reads them, which takes no torch."""
