"""Backends make the update: plain torch, and Composer. Private."""
