"""The on-disk format: tables, writer and reader. Ranks import this file, so it imports little."""

from typing import Any

# One row of a table, by column name.
Row = dict[str, Any]
