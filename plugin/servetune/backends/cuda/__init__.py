"""The runner, with its CUDA graphs, streams and guards, for the backends that run on a GPU."""
