"""Bytes to requests, and results to bytes."""
