"""Names frames and call sites, on the rank's own node."""

import os

from mpiscope.collect.naming import demangling, libraries, texts
from mpiscope.collect.naming.binary import Binary, modified_ns
from mpiscope.collect.naming.libraries import library_at
from mpiscope.protocol.batch import Frame, SiteDefinition
from mpiscope.protocol.notes import ImportNote, SourceNote
from mpiscope.rank.core import is_user_file
from mpiscope.recording.schema import LONGEST_CODE

__all__ = ["PythonSources", "forget_rebuilt", "library_at", "native_frames", "native_sites"]

_binaries: dict[str, Binary] = {}


class PythonSources:
    """The files and cells of one rank, whose process started at `started_ns` of the wall clock."""

    def __init__(self, started_ns: int) -> None:
        self._started_ns = started_ns
        self._imported_ns: dict[str, int] = {}
        # By the name under which each cell was compiled.
        self.labels: dict[str, str] = {}
        self._cells: dict[str, texts.Text] = {}

    def take(self, note: SourceNote | ImportNote) -> None:
        if isinstance(note, SourceNote):
            self._cells[note.file], self.labels[note.file] = texts.Text(note.text), note.label
        else:
            self._imported_ns[note.file] = note.changed_ns
            # Read now, since it may have been edited again by the time that a line of it is named.
            texts.python_file(note.file, note.changed_ns)

    def code(self, file: str, line: int | None, label: str | None = None) -> str | None:
        """None if the file has changed since the rank may have loaded it, and was not yet read."""
        loaded_ns = self._imported_ns.get(file, self._started_ns)
        if (text := self._cells.get(file) or texts.python_file(file, loaded_ns)) is None:
            return None
        if is_user_file(file):
            texts.mark_own(label or file, text)
        return text.line(line)

    def frame(self, file: str, line: int | None, function: str, caller: Frame | None) -> Frame:
        line = line if line is not None and line > 0 else None
        if (file, function) == ("<string>", "<module>") and caller is not None:
            return Frame(function, file, line, None, caller.library)
        if not is_user_file(file):
            return Frame(function, file, line, None, libraries.library_of(file))
        label = self.labels.get(file)
        return Frame(function, label or file, line, self.code(file, line, label))


def _binary(path: str) -> Binary:
    return _binaries.get(path) or _binaries.setdefault(path, Binary(path))


def forget_rebuilt() -> None:
    """For when a rank has started. Until then, ranks run the binaries that were read before."""
    for path, binary in list(_binaries.items()):
        if binary.built_ns != modified_ns(path):
            del _binaries[path]


def native_frames(binary: str, offsets: list[int]) -> list[tuple[Frame, ...]]:
    """The frames at each return address, outermost first: inlining makes several of one.

    An offset is an address less the object's load bias. For the instruction that a thread was
    about to run, give its offset plus 1. All code of a binary that has no symbol is one frame,
    with no `function`. Any thread may call this. The first call for a binary may take seconds.
    """
    # A return address is the instruction after the call.
    return _binary(binary).frames([max(offset - 1, 0) for offset in offsets])


def native_sites(binary: str, offsets: list[int]) -> list[SiteDefinition]:
    """The sites of return addresses. Without debug information, a site has no line."""
    name, known = os.path.basename(binary), _binary(binary)
    found = [each[-1] for each in known.locate([max(offset - 1, 0) for offset in offsets])]
    callers = demangling.full_names(at.function for at in found if at.function)
    sites = []
    for offset, at in zip(offsets, found, strict=True):
        caller = callers.get(at.function or "", f"{name}+{offset:#x}")
        # Where the source is not to be had, the calling function stands in for it.
        code = known.code_at(at) or f"in {caller}"[:LONGEST_CODE]
        sites.append(SiteDefinition(at.file or name, at.line, caller, code))
    return sites
