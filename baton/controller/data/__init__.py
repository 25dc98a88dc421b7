"""Reading rows, making prompts of them, and drawing them in a seeded order. Private."""
