"""Requests in and replies out, for one model. Nothing here knows which host it runs in."""
