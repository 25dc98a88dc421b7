"""Nodes and devices: launchers, Ray, placement and environment variables. Private."""
