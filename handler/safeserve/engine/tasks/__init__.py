"""What each encoder task does before and after its forward pass."""
