"""Living within a device's memory: retrying work that ran out of it, and lending it to the sampler. Private."""
