"""The rules by which answers are judged, for the gate, spot checks and shadow checks."""
