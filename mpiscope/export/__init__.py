"""A recording in other tools' formats: one reader of the trace, and a writer for each format."""
