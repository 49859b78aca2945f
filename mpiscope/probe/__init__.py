"""The C probe: its sources, the wrapper generator, and where its libraries are installed."""
