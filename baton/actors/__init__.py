"""RolloutActors, TrainActors and what both need. Private."""
