"""Names the addresses of one program or shared library, and remembers them."""

import functools
import os
import re
import threading

from mpiscope._log import survive
from mpiscope.collect.naming import demangling, libraries, texts
from mpiscope.collect.naming.addr2line import Addr2line, Location
from mpiscope.collect.naming.elf import ElfFile
from mpiscope.protocol.batch import Frame

# addr2line may need 15 times as much memory, which the node's ranks may not have to spare.
_MOST_DEBUG_BYTES, _MOST_INSTALLED_DEBUG_BYTES = 256 << 20, 64 << 20


def modified_ns(path: str) -> int | None:
    with survive(f"looking at {path}", OSError, ValueError):
        return os.stat(path).st_mtime_ns
    return None


def _open(path: str | None) -> ElfFile | None:
    if path is not None and os.path.isabs(path) and os.path.isfile(path):
        with survive(f"reading {path}", OSError, ValueError, IndexError):
            return ElfFile(path)
    return None


class Binary:
    """Any thread may use it. The file is read when it is first needed."""

    def __init__(self, path: str) -> None:
        self._path, self._name = path, os.path.basename(path)
        self._library = libraries.library_of(path)
        self.built_ns = modified_ns(path)
        self._lock = threading.RLock()
        self._frames: dict[int, tuple[Frame, ...]] = {}
        self._short_names: dict[str | None, str | None] = {None: None}

    @functools.cached_property
    def _elf(self) -> ElfFile | None:
        if (elf := _open(self._path)) is None or elf.debug_bytes:
            return elf
        debug = _open(elf.separate_debug_file())
        return debug if debug and debug.is_same_build(elf) and not debug.is_stripped else elf

    @functools.cached_property
    def _addr2line(self) -> Addr2line | None:
        is_installed = libraries.is_installed(self._path)
        most = _MOST_INSTALLED_DEBUG_BYTES if is_installed else _MOST_DEBUG_BYTES
        elf = self._elf
        return Addr2line(elf.path) if elf is not None and 0 < elf.debug_bytes <= most else None

    @functools.cached_property
    def _is_program(self) -> bool:
        is_shared = re.search(r"\.so(?:\.|$)", self._name) is not None
        return self._elf is not None and not is_shared and self._library != "python"

    @functools.cached_property
    def _is_own_without_lines(self) -> bool:
        """Where `main` has lines, code that has none was linked in from some library."""
        if self._elf is None or not self._is_program or libraries.is_installed(self._path):
            return False
        main = self._elf.address_of("main")
        return main is None or self.locate([main])[0][0].line is None

    def locate(self, addresses: list[int]) -> list[list[Location]]:
        """For each address one location or more, outermost first."""
        with self._lock:
            elf, lines = self._elf, self._addr2line
            found = [[] for _ in addresses] if lines is None else lines.locate(addresses)
        for address, locations in zip(addresses, found, strict=True):
            outer = locations[0] if locations else Location(None)
            symbol = None if elf is None else elf.function_at(address)
            locations[:1] = [outer._replace(function=symbol or outer.function)]
        return found

    def frames(self, addresses: list[int]) -> list[tuple[Frame, ...]]:
        if new := [each for each in dict.fromkeys(addresses) if each not in self._frames]:
            with self._lock:
                found = self.locate(new)
                symbols = {each.function or "" for locations in found for each in locations}
                unknown = filter(None, symbols - self._short_names.keys())
                self._short_names.update(demangling.short_names(unknown))
                for address, locations in zip(new, found, strict=True):
                    self._frames[address] = tuple(map(self._frame, locations))
        return [self._frames[address] for address in addresses]

    def _frame(self, at: Location) -> Frame:
        library = self._library_at(at)
        code = self.code_at(at) if library is None else None
        function = self._short_names[at.function]
        return Frame(function, at.file or self._name, at.line, code, library, native=True)

    def code_at(self, at: Location) -> str | None:
        """None if the source is missing, or has changed since the binary was built."""
        if at.file is None or self.built_ns is None:
            return None
        text = texts.compiled_file(at.file, self.built_ns)
        if text is not None and self._library_at(at) is None:
            texts.mark_own(at.file, text)
        return None if text is None else text.line(at.line)

    def _library_at(self, at: Location) -> str | None:
        if at.function == "_start":
            return "libc"
        if at.file is None:
            return None if self._is_own_without_lines else self._library
        is_installed = libraries.is_installed(self._path)
        has_source = os.path.isabs(at.file) and os.path.isfile(at.file)
        # A program may be installed from its author's folder, or run where that is not mounted.
        if self._is_program:
            may_be_own = has_source or not is_installed
        else:
            may_be_own = has_source and not is_installed and self._library != "python"
        # Nobody reads the C that Cython writes.
        is_generated = "__pyx_" in (at.function or "").lower() and not at.file.endswith(".pyx")
        if not may_be_own or is_generated:
            return self._library
        return libraries.library_of_header(at.file) if libraries.is_installed(at.file) else None
