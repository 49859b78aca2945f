"""The on-disk format: schema, writer and reader."""
