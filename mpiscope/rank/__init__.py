"""The Python that runs inside a rank. Importing it loads only the standard library."""
