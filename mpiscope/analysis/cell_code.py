"""Quoting the code of a cell's line wherever one is named.

An engine never gets a cell's %%px line, so its numbers are one less than those of the notebook's
gutter. The code says which line is meant.
"""

import re
from dataclasses import replace

from mpiscope.analysis.finding import Finding
from mpiscope.recording.snapshot import Snapshot

# The labels that `rank/cells.py` gives to cells.
_CELL = r"(?:earlier )?cell \d+(?: of another client)?"
_PLACE = re.compile(rf"\b({_CELL}), line (\d+)")
_LONGEST_QUOTE = 60


def is_cell(file: str | None) -> bool:
    return re.fullmatch(_CELL, file or "") is not None


def with_code(snapshot: Snapshot, finding: Finding) -> Finding:
    """The finding, with the code after the first mention of each line of a cell."""
    # What follows the first line is a stack, which has its code.
    words, newline, stack = finding.message.partition("\n")
    unquoted = {place[0] for place in _PLACE.finditer(words)}

    def quote(place: re.Match[str]) -> str:
        code = _recorded_code(snapshot, place[1], int(place[2])) if place[0] in unquoted else None
        unquoted.discard(place[0])
        return quoting(place[0], code, in_parentheses=words.startswith(")", place.end()))

    return replace(finding, message=_PLACE.sub(quote, words) + newline + stack)


def quoting(place: str, code: str | None, in_parentheses: bool) -> str:
    if not code:
        return place
    if len(code) > _LONGEST_QUOTE:
        code = f"{code[: _LONGEST_QUOTE - 1]}…"
    return f"{place}: `{code}`" if in_parentheses else f"{place} (`{code}`)"


def code_in_frames(frames: str | None, file: str, line: int | None) -> str | None:
    """The code of a line in a traceback or a sampled stack, if that has the line."""
    frame = rf'  (?:File ")?{re.escape(file)}"?, line {line}, in .*\n[ |]{{4,}}(?!File ")(\S.*)'
    found = re.search(frame, frames or "")
    return found[1] if found else None


def _recorded_code(snapshot: Snapshot, cell: str, line: int) -> str | None:
    known = (snapshot.table(name).filter(file=cell, line=line) for name in ("sites", "paths"))
    codes = {code for rows in known for code in rows["code"].drop_nulls()}
    if not codes:
        # A line that calls no MPI is named only because it raised, or because it was sampled.
        raised = snapshot.table("ranks").filter(error_file=cell, error_line=line)["traceback"]
        sampled = snapshot.table("samples").filter(file=cell, line=line)["stack"]
        codes = {code_in_frames(frames, cell, line) for frames in {*raised, *sampled}} - {None}
    # Each %px line of one cell is a line 1.
    return codes.pop() if len(codes) == 1 else None
