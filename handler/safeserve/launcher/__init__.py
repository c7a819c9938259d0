"""`safeserve serve`: the process that starts and watches TorchServe or MMS."""
