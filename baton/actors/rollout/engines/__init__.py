"""Engines sample tokens: the built-in one, and vLLM. Private."""
