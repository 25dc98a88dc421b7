"""The config: its schema, and how it is read and saved. Private."""
