"""Playing an episode: turns, tools, environments and agents. Private."""
