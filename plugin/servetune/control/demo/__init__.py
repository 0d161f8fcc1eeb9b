"""The whole loop on a real model, in a real TorchServe."""
