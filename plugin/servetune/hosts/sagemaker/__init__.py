"""SageMaker's PyTorch toolkit: its handler in TorchServe, and archives with no manifest."""
