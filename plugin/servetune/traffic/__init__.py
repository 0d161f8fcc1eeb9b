"""What traffic looks like, as plain data: signatures, samples, shapes and profiles."""
