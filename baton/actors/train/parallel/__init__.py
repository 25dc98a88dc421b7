"""Sharding a model over the train ranks, in memory and on disk. Private."""
