"""SetFit: a sentence embedding, and a head that classifies it."""
