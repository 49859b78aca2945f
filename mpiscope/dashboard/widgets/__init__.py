"""HTML fragments and controls that several views use."""
