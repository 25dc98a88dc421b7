"""`baton verify`: two trial steps on the real workers, compared with plain transformers. Private."""
