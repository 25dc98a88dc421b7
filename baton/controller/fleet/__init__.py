"""The running actors: starting, calling and replacing them. Private."""
