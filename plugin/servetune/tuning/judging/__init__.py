"""The gate, the race, and the choice among those that pass."""
