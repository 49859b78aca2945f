"""Advice, each piece only on evidence from the run."""
