"""The dashboard's server and its views."""
