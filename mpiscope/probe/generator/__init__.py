"""Writes the wrappers and the shared layout as C, at build time."""
