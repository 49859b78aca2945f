"""The hub: one process for each run, which writes what the relays send into the recording."""
