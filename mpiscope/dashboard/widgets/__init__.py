"""HTML fragments and inputs that several views use."""
