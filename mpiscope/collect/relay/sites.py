"""Turns a rank's notes of frames and sites into the definitions of paths and sites."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from mpiscope.collect import sources
from mpiscope.collect.numbering import Numbering, Translation
from mpiscope.protocol.batch import Batch, Frame, SiteDefinition
from mpiscope.protocol.probe_notes import FrameNote, SiteNote


class SiteReader:
    """`numbers` leads from the rank's own numbers of sites to the relay's."""

    def __init__(self, numbering: Numbering, python: sources.PythonSources) -> None:
        self.numbers = Translation()
        self._numbering, self._python = numbering, python
        self._notes: dict[int, FrameNote] = {}
        # Inlining makes several frames of one.
        self._frames: dict[int, tuple[Frame, ...]] = {}
        self._lines = {0: SiteDefinition(None, None, None, None)}
        # From a path and the rank's number of a frame, to the longer path and its last frame.
        self._steps: dict[tuple[int, int], tuple[int, Frame]] = {}
        self._waiting: list[SiteNote] = []

    def take(self, note: FrameNote | SiteNote) -> None:
        if isinstance(note, SiteNote):
            self._waiting.append(note)
            return
        self._notes[note.frame] = note
        if note.offset is None:
            # Named now, since a later note may give its file another text.
            frame = self._python.frame(note.file, note.line, note.function, None)
            self._frames[note.frame] = (replace(frame, file=note.label or frame.file),)

    def define(self, batch: Batch) -> None:
        """Defines the sites that were taken. Together, since a look-up may start a process."""
        sites, self._waiting = self._waiting, []
        unnamed = {number for site in sites for number in site.path} - self._frames.keys()
        for binary, at in self._addresses(unnamed).items():
            self._frames.update(zip(at, sources.native_frames(binary, [*at.values()]), strict=True))
        unnamed = {site.line for site in sites} - self._lines.keys()
        for binary, at in self._addresses(unnamed).items():
            self._lines.update(zip(at, sources.native_sites(binary, [*at.values()]), strict=True))
        for number in unnamed - self._lines.keys():
            self._lines[number] = self._python_line(number)
        for note in sites:
            library = sources.library_at(self._notes[note.via].file) if note.via else None
            path, method = self._path(batch, note.path), self._method(note)
            site = replace(self._lines[note.line], library=library, path=path, method=method)
            self.numbers.define(note.site, self._numbering.site(batch, site))

    def _addresses(self, numbers: Iterable[int]) -> dict[str, dict[int, int]]:
        """The offsets of those frames that are compiled, by binary and number."""
        found: dict[str, dict[int, int]] = defaultdict(dict)
        for number in numbers:
            if (offset := self._notes[number].offset) is not None:
                found[self._notes[number].file][number] = offset
        return found

    def _python_line(self, number: int) -> SiteDefinition:
        note, (frame,) = self._notes[number], self._frames[number]
        code = frame.code or self._python.code(note.file, frame.line, note.label)
        return SiteDefinition(frame.file, frame.line, frame.function, code)

    def _path(self, batch: Batch, numbers: Iterable[int]) -> int:
        path, caller = 0, None
        for number in numbers:
            if (path, number) not in self._steps:
                note, frames = self._notes[number], self._frames[number]
                if note.file == "<string>":
                    frames = (self._python.frame(note.file, note.line, note.function, caller),)
                self._steps[path, number] = self._numbering.path(batch, frames, path), frames[-1]
            path, caller = self._steps[path, number]
        return path

    def _method(self, site: SiteNote) -> str | None:
        """Some of mpi4py's methods, such as those of `pkl5`, are Python that calls other ones."""
        if (method := site.method) is None:
            return None
        for number in reversed(site.path or [site.via or site.line]):
            if (note := self._notes.get(number)) is None or "/mpi4py/util/" not in note.file:
                break
            method = note.function.rpartition(".")[2]
        return None if method.startswith(("_", "<")) else method
