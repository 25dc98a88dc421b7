"""When a group is sampled, and on which replica. Private."""
