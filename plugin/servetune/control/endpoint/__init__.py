"""The routes under /servetune on TorchServe's management port."""
