"""The commands of `servetune`: their options, and what they print."""
