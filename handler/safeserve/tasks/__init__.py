"""What each kind of model does before and after its forward pass."""
