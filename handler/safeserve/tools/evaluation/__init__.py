"""How right a classifier is on a user's own labelled rows."""
