"""TorchServe: its handler, archives, model config, endpoint and server."""
