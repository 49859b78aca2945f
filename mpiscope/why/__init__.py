"""Tells from outside where the ranks of a job are that was started without mpiscope."""
