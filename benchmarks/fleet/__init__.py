"""A bucket and a Ray cluster on loopback, and what replicas ask of the bucket."""
