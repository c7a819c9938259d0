"""Compares safeserve's answers with those of the model's own library, for `check` and `package`."""
