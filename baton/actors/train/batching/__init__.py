"""From a batch of episodes to each rank's packed micro-batches. Private."""
