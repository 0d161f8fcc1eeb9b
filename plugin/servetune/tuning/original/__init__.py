"""The user's module in the builder: verified, run on its samples, and exported."""
