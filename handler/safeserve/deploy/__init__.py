"""Archives and where models come from."""
