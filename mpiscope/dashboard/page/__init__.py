"""A page around the views: live in a browser tab, static in a cell, or as a report."""
