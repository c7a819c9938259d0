"""TorchServe and MMS: the launcher that starts and watches them, and the code that their workers call."""
