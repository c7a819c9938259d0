"""What a model folder holds, read without torch."""
