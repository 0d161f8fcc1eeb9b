"""What an operator runs. Importing any of it imports no torch."""
