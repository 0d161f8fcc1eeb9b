"""Archives that people serve, each wrapped and compared with itself in a real TorchServe."""
