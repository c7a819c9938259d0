"""What TorchServe calls, and the launcher that runs TorchServe."""
