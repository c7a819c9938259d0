"""The stock model: transformers' own, eager or compiled. It is the reference, and needs torch."""
