"""Variables, events, process sets and tool stacks, compared across ranks."""
