"""The built-in server: an ASGI host for one model or many, with no Java."""
