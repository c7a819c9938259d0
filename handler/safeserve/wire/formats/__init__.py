"""The formats that a body can have: JSON, CSV, plain text and forms."""
