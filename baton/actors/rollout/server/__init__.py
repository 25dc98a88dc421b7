"""A replica's OpenAI-compatible HTTP server. Private."""
