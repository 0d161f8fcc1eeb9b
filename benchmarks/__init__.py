"""Measurements of ServeTune against its peers. docs/benchmarks.md has the method."""
