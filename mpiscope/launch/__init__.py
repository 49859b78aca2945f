"""Finding the MPI and its launcher, and starting clusters and plain jobs."""
