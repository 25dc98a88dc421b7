"""Checkpoints and exported models: when they are written, where, and how they are found again."""
