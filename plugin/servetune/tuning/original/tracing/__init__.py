"""The legacy exporter, which traces one call, and the proof of what that trace holds for."""
