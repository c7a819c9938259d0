"""Compiled models and probe results, on disk and in archives."""
