"""The servers that ServeTune runs in."""
