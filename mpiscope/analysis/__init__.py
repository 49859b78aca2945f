"""Pure functions from tables to tables and findings."""
