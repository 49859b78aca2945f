"""Time that ranks lost in MPI because another rank was late."""
