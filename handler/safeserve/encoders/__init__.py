"""The ways that texts become vectors. A task gives the vectors their meaning."""
