"""Settings, errors, requests and what processes say to each other. Standard library only."""
