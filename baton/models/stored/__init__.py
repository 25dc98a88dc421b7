"""A model as its files hold it, which may be with a vision tower, or quantised."""
