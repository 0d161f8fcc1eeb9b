"""The host of `servetune.tune`: any Python program."""
