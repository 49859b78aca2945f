"""Findings other than hangs, a module for each subject. `diagnosis._ADVICE` lists them."""
