"""Time outside MPI: where it is spent, and what the run's length depends on."""
