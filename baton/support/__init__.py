"""Small helpers that every layer may import. Private."""
