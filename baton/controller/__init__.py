"""The controller: the loop, and everything that it calls on. Private."""
