"""Which shapes an engine takes, and which padding is proved harmless."""
