"""The scenes of `mpiscope demo`, and the solver that they run."""
