"""The dashboard's web server, and the handle by which its owner starts and stops it."""
