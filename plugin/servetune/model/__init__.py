"""The user's handler and modules, as both the worker and the builder see them."""
