"""The memory plan: what each side needs of its GPU, and the settings that make a run fit. Private."""
