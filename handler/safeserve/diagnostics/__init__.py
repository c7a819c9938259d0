"""The stack report, what it rules out, and what a failure means."""
