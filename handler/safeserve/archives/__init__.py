"""Writes, fetches and publishes model archives."""
