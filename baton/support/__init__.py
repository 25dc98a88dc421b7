"""Plumbing that knows nothing of RL: files, JSON, imports and processes. Private."""
