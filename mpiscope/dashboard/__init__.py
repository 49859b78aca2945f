"""The dashboard. Imports point one way: server, page, views, plots, widgets, static."""
