"""One module for each command of `servetune`."""
