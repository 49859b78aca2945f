"""The public tables, and the selections that limit them to ranks, times or a region."""
