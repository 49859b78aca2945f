"""Bokeh figures that several views use."""
