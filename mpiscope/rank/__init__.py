"""What runs inside a rank. It imports the standard library and mpi4py only."""
