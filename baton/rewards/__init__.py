"""Built-in rewards, how rewards are called, and the processes that run them. Private."""
