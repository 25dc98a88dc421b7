"""Where results go: the run folder, the terminal and the loggers. Private."""
