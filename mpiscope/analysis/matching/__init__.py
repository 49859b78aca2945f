"""Pairing sends with receives."""
