"""The relay: one process on each node, which reads its ranks' segments and feeds the hub."""
