"""Noticing that a run is going bad, and taking it back to when it was healthy. Private."""
