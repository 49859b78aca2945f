"""Finding the MPI library and its launcher, and asking them what they offer."""
