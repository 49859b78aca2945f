"""Finding the MPI and its launcher, and starting clusters, plain jobs and the lessons."""
