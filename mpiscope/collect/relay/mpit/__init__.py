"""Gives meaning to what a rank's executor reports of MPI_T, and decides what it may be asked."""
