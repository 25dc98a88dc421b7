"""A model's text: its chat format, its thinking, its tool calls and how replies are read."""
