"""The safeserve command."""
