"""The maths, as pure functions: advantages, losses and normalisers. Private."""
