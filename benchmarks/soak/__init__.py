"""A real TorchServe under load, put through everything that production does to it."""
