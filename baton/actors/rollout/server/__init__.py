"""A replica's HTTP server, which speaks the APIs of OpenAI and Anthropic. Private."""
