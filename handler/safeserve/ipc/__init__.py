"""How our processes talk to each other, and how they end together."""
