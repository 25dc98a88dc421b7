"""Everything that can be known to be wrong before a worker starts. Private."""
