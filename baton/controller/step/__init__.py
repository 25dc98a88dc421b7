"""What a step function holds and hands back: episodes, its arguments to `train`, and its state."""
