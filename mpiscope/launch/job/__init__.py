"""Running a plain command under the MPI's launcher."""
