"""What `collect/sources.py` names frames from: symbols, debug information and source files."""
