"""The recorded text of the user's own files and cells."""

from typing import NamedTuple

import polars as pl

from mpiscope._wording import bytes_text
from mpiscope.recording.schema import LONGEST_CODE, MOST_BYTES_A_SOURCE, MOST_BYTES_OF_SOURCES
from mpiscope.recording.snapshot import Snapshot

_NOT_KEPT = (
    "The recording does not have this text. It keeps the user's own files, if they are on the "
    "rank's node and have not changed since they were loaded or compiled, up to "
    f"{bytes_text(MOST_BYTES_A_SOURCE)} each and {bytes_text(MOST_BYTES_OF_SOURCES)} in all."
)
_CHANGED = "Its text changed during the run, and these lines are not all of one version."


class SourceText(NamedTuple):
    """Line n is `lines[n - 1]`. If there are none, `gaps` says why."""

    lines: list[str]
    gaps: tuple[str, ...] = ()


def source_text(snapshot: Snapshot, file: str, shown: pl.DataFrame) -> SourceText:
    """The latest version of a file or cell that has the `code` at the `line` of each row shown."""
    versions = snapshot.table("sources").filter(file=file)["text"].drop_nulls()
    quoted = shown.filter(pl.col("line") > 0).select("line", "code").unique().rows()
    for text in versions.reverse():
        lines = text.removesuffix("\n").split("\n")
        if all(_agrees("".join(lines[line - 1 : line]).strip(), code) for line, code in quoted):
            return SourceText(lines)
    return SourceText([], (_CHANGED if len(versions) else _NOT_KEPT,))


def _agrees(line: str, code: str | None) -> bool:
    """`code` has only the start of a very long line."""
    return line[:LONGEST_CODE] == (code or "")
