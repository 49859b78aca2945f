"""The text of source files as it was when a rank loaded them, whatever was edited since."""

import io
import os
import re
import threading
import time
import tokenize
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from mpiscope._log import survive
from mpiscope.recording.schema import LONGEST_CODE

_MOST_READ_BYTES = 16 << 20


class Text:
    def __init__(self, text: str) -> None:
        # Not splitlines: neither Python nor a compiler counts a line at a form feed.
        self.lines = re.split("\r\n|\r|\n", text)

    def line(self, number: int | None) -> str | None:
        """The code of a line, which counts from 1."""
        if number is None or not 1 <= number <= len(self.lines):
            return None
        return self.lines[number - 1].strip()[:LONGEST_CODE] or None


@dataclass
class _Version:
    """A file was so from `changed_ns` until at least `seen_ns`, on the wall clock."""

    changed_ns: int
    seen_ns: int
    text: Text | None


_lock = threading.Lock()
_versions: dict[str, list[_Version]] = defaultdict(list)
_own: dict[str, list[Text]] = {}


def python_file(path: str, loaded_ns: int) -> Text | None:
    """What the file held at that time of the wall clock, if that can still be known."""
    # Unlike the time of modification, this one also moves when an old copy is put back.
    return _text_at(path, loaded_ns, lambda status: status.st_ctime_ns, _decode_python)


def compiled_file(path: str, built_ns: int) -> Text | None:
    """As `python_file`, for the source of a binary that was last modified at `built_ns`."""
    return _text_at(path, built_ns, lambda status: status.st_mtime_ns, _decode_compiled)


def mark_own(name: str, text: Text) -> None:
    """Says that the user's own file, or the cell with this label, has had this text."""
    with _lock:
        if text not in _own.setdefault(name, []):
            _own[name].append(text)


def own_texts(name: str | None) -> list[Text]:
    return list(_own.get(name or "", ()))


def _decode_python(data: bytes) -> str:
    encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
    # Some codecs give lone surrogates, which no batch can hold.
    return data.decode(encoding, "replace").encode(errors="replace").decode()


def _decode_compiled(data: bytes) -> str:
    """C and Fortran declare no encoding, and a stray byte in a comment must not hide a line."""
    return data.decode("utf-8-sig", "replace")


def _text_at(
    path: str,
    time_ns: int,
    changed_ns: Callable[[os.stat_result], int],
    decode: Callable[[bytes], str],
) -> Text | None:
    if not os.path.isabs(path):
        return None
    with _lock, survive(f"reading {path}", OSError, ValueError, SyntaxError, LookupError):
        versions = _versions[path]
        for version in reversed(versions):
            if version.changed_ns <= time_ns <= version.seen_ns:
                return version.text
        now_ns = time.time_ns()
        if not os.path.isfile(path) or changed_ns(status := os.stat(path)) > time_ns:
            return None
        if not versions or versions[-1].changed_ns != changed_ns(status):
            versions.append(_Version(changed_ns(status), now_ns, None))
            if status.st_size <= _MOST_READ_BYTES:
                with open(path, "rb") as file:
                    data = file.read(_MOST_READ_BYTES)
                    if changed_ns(os.fstat(file.fileno())) == changed_ns(status):
                        versions[-1].text = Text(decode(data))
        # A file server's clock may be ahead of ours.
        versions[-1].seen_ns = max(now_ns, time_ns)
        return versions[-1].text
    return None
