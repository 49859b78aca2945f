"""The messages between mpiscope's processes, each defined once as a type."""
