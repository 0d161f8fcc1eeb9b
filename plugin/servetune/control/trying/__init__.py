"""`servetune try`: what clients will see of an archive, found on a private TorchServe."""
