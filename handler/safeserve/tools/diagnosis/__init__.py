"""The `doctor` and `explain` commands. A server does not need them, so archives leave them out."""
