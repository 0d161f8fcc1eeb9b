"""ServeTune makes a model that TorchServe serves faster, from its own traffic."""
