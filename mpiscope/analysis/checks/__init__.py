"""Wrong data, leaks and crashes, a module for each subject. `rules.py` lists them."""
