"""Rows on their way from the agent to the recording."""

from mpiscope.rank.core import Probe
from mpiscope.recording import Row

# JSON may take six bytes for a character, and a note holds 256 KiB.
_BATCH_CHARACTERS = 40_000


def send(probe: Probe, table: str, rows: list[Row], lossy: bool = False) -> None:
    """Sends any number of rows, in notes that fit."""
    first = characters = 0
    for number, row in enumerate(rows):
        size = len(repr(row))
        if characters and characters + size > _BATCH_CHARACTERS:
            probe.rows(table, rows[first:number], lossy)
            first, characters = number, 0
        characters += size
    if rows:
        probe.rows(table, rows[first:], lossy)
