"""Whatever owns a model's service: TorchServe or MMS, the built-in server, or a Python program."""
