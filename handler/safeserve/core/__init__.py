"""Settings, errors, options and results: the types that every other package shares."""
