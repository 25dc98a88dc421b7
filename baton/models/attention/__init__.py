"""Attention over packed sequences. Private."""
