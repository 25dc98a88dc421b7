"""The places that get a copy of a run's metrics: MLflow, Weights & Biases, TensorBoard and the user's own. Private."""
