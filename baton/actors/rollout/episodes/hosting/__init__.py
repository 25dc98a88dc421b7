"""Where an episode's agent or environment runs: on threads of the replica, or in worker processes."""
