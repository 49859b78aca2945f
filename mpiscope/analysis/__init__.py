"""Turns a snapshot of a recording into tables and findings."""
