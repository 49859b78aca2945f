"""What a hub leaves with the run's owner, so that another can carry on if it is killed.

The journal is the hub's state at some commit, and each message that has changed it since. A message
is in the journal before the hub answers it, so no relay or client has to keep it any longer.
"""

import contextlib
import os
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpiscope._log import survive

# Past either, the journal begins again from the present state. They bound a restart's work.
_MOST_ENTRIES, _MOST_BYTES = 500, 16 << 20
# Writing a byte of the state takes many times as long as writing one of a message.
_STATE_WEIGHT = 8


class Entry(NamedTuple):
    """A message. Its rows are in every manifest whose version is higher than `version`."""

    version: int
    now: float
    from_client: bool
    frames: Sequence[bytes | memoryview]


class Contents(NamedTuple):
    """The rows from before `state` are in every manifest whose version is higher than `version`."""

    version: int
    state: Any
    entries: list[Entry]


class Journal:
    """It is kept in two nameless files in turn, so that one of them is whole at any moment.

    Only this run's hubs write them. A write that fails empties both until the next `rewrite`.
    """

    def __init__(self, files: Sequence[int]) -> None:
        self._file, self._spare = files
        self._state_bytes = self._entry_bytes = self._entries = 0

    def recover(self) -> Contents | None:
        """What earlier hubs have left, if anything. Further entries go after it."""
        for _ in range(2):
            records, ends = _read_whole_records(self._file)
            if records:
                os.ftruncate(self._spare, 0)
                os.ftruncate(self._file, ends[-1])
                (version, state), *entries = records
                self._state_bytes, self._entry_bytes = ends[0], ends[-1] - ends[0]
                self._entries = len(entries)
                return Contents(version, state, entries)
            self._file, self._spare = self._spare, self._file
        return None

    def append(self, entry: Entry) -> None:
        self._entries += 1
        if self._state_bytes:
            frames = [pickle.PickleBuffer(each) for each in entry.frames]
            self._entry_bytes += self._write(self._file, entry._replace(frames=frames))  # type: ignore[arg-type]

    def is_long(self) -> bool:
        """Never before it outweighs the state, so that a large state is seldom written."""
        past_limit = self._entries >= _MOST_ENTRIES or self._entry_bytes >= _MOST_BYTES
        return past_limit and self._entry_bytes >= _STATE_WEIGHT * self._state_bytes

    def rewrite(self, version: int, state: object) -> None:
        """Begins again from this state, with no entries."""
        os.ftruncate(self._spare, 0)
        self._state_bytes = self._write(self._spare, (version, state))
        os.ftruncate(self._file, 0)
        self._file, self._spare = self._spare, self._file
        self._entry_bytes = self._entries = 0

    def _write(self, file: int, record: object) -> int:
        """Gives the number of bytes that it has added."""
        with survive("writing the hub's journal", OSError), open(file, "ab", closefd=False) as out:
            start = out.tell()
            pickle.dump(record, out, protocol=5)
            out.flush()
            return out.tell() - start
        # With a message missing, a successor would lose its rows without knowing.
        os.ftruncate(self._file, 0)
        os.ftruncate(self._spare, 0)
        self._state_bytes = 0
        return 0


def _read_whole_records(file: int) -> tuple[list[Any], list[int]]:
    """The records, and where each ends. A hub may have been killed in the middle of the last."""
    records, ends = [], []
    with (
        open(file, "rb", closefd=False) as stream,
        contextlib.suppress(EOFError, pickle.UnpicklingError),
    ):
        stream.seek(0)
        while True:
            records.append(pickle.load(stream))
            ends.append(stream.tell())
    return records, ends
