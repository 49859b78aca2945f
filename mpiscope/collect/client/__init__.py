"""What the process that owns a run uses to start its hub and relay, and to talk to them."""
