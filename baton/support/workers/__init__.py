"""Processes that run the user's code and can be killed: the `parent` side, the `child` side and their `messages`."""
