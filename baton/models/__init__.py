"""Loading a transformers model, running it on packed tokens, and its way of writing a conversation. Private."""
