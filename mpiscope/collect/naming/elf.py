"""The function symbols of an ELF file, and where its debug information is."""

import os
from typing import BinaryIO

import numpy as np

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_HEADER = np.dtype(
    {
        "names": ["sections_at", "sections", "names_section"],
        "formats": ["u8", "u2", "u2"],
        "offsets": [40, 60, 62],
    }
)
_SECTION = np.dtype(
    {
        "names": ["name", "offset", "size"],
        "formats": ["u4", "u8", "u8"],
        "offsets": [0, 24, 32],
        "itemsize": 64,
    }
)
_SYMBOL = np.dtype(
    {
        "names": ["name", "info", "section", "start", "size"],
        "formats": ["u4", "u1", "u2", "u8", "u8"],
        "offsets": [0, 4, 6, 8, 16],
    }
)
_FUNCTION = 2
# A note's three numbers and "GNU" come before the build id.
_NOTE_HEADER_BYTES = 16


def _string_at(strings: bytes, start: int) -> str:
    return strings[start : strings.index(b"\0", start)].decode(errors="replace")


class ElfFile:
    """Raises OSError, ValueError or IndexError for a file that is unreadable or damaged."""

    def __init__(self, path: str) -> None:
        self.path = path
        with open(path, "rb") as file:
            header = file.read(_HEADER.itemsize)
            if not header.startswith(_MAGIC):
                raise ValueError(f"{path} is no ELF file of 64 bits")
            sections_at, count, names_section = np.frombuffer(header, _HEADER)[0].item()
            table = _read(file, sections_at, count * _SECTION.itemsize)
            listed = np.frombuffer(table, _SECTION).tolist()
            names = _read(file, *listed[names_section][1:])
            sections = {_string_at(names, name): (offset, size) for name, offset, size in listed}

            def section(name: str) -> bytes:
                return _read(file, *sections.get(name, (0, 0)))

            # A stripped file has only the symbols that it exports.
            self.is_stripped = ".symtab" not in sections
            symbols = np.frombuffer(section(".dynsym" if self.is_stripped else ".symtab"), _SYMBOL)
            self._names = section(".dynstr" if self.is_stripped else ".strtab")
            self._build_id = section(".note.gnu.build-id")[_NOTE_HEADER_BYTES:].hex()
            self._debug_link = os.fsdecode(section(".gnu_debuglink").partition(b"\0")[0])
        self.debug_bytes: int = sections.get(".debug_info", (0, 0))[1]
        is_defined = (symbols["section"] != 0) & (symbols["size"] != 0)
        symbols = symbols[is_defined & (symbols["info"] & 0xF == _FUNCTION)]
        self._symbols = symbols[np.argsort(symbols["start"])]
        self._starts = self._symbols["start"].astype(np.int64)

    def function_at(self, address: int) -> str | None:
        """The symbol whose extent holds the address. Of aliases it gives the plainest."""
        end = int(np.searchsorted(self._starts, address, side="right"))
        first = np.searchsorted(self._starts, self._starts[end - 1]) if end else 0
        names = [
            _string_at(self._names, name).partition("@")[0]
            for name, _, _, start, size in self._symbols[first:end].tolist()
            if address < start + size
        ]
        return min(names, key=lambda name: (name.startswith("_"), len(name), name), default=None)

    def address_of(self, function: str) -> int | None:
        """Where a function with a short name, such as `main`, begins."""
        wanted, offsets = function.encode() + b"\0", self._symbols["name"]
        text = np.frombuffer(self._names + bytes(len(wanted)), np.uint8)
        same = np.all([text[offsets + i] == byte for i, byte in enumerate(wanted)], axis=0)
        return int(self._starts[same][0]) if same.any() else None

    def separate_debug_file(self) -> str | None:
        """The file to which its debug information was moved, if that is on this node."""
        folder, build_id = os.path.dirname(self.path), self._build_id
        places = [f"/usr/lib/debug/.build-id/{build_id[:2]}/{build_id[2:]}.debug"]
        for each in (folder, f"{folder}/.debug", f"/usr/lib/debug{folder}"):
            places.append(f"{each}/{self._debug_link}")
        return next((path for path in places if path != self.path and os.path.isfile(path)), None)

    def is_same_build(self, other: "ElfFile") -> bool:
        return self._build_id == other._build_id


def _read(file: BinaryIO, offset: int, size: int) -> bytes:
    if offset + size > os.fstat(file.fileno()).st_size:
        raise ValueError(f"{file.name} is cut short")
    file.seek(offset)
    return file.read(size)
