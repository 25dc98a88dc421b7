"""Recurrent and convolutional layers, for tokens that are not one plain sequence."""
