"""The code at a call site, found on the rank's own node."""

import itertools
import linecache
import os
import re

from mpiscope._log import survive
from mpiscope._processes import capture
from mpiscope.protocol.batch import Frame, SiteDefinition

_LONGEST_LINE = 500
# Through these, Python code calls a C function itself.
_FOREIGN_CALLERS = ("libffi", "_ctypes", "_cffi_backend")


def line_of(text: str, line: int | None) -> str | None:
    # Not splitlines: Python counts no line at a form feed.
    lines = re.split("\r\n|\r|\n", text)
    if line is None or not 1 <= line <= len(lines):
        return None
    return lines[line - 1].strip()[:_LONGEST_LINE] or None


def line_in_file(path: str, line: int | None) -> str | None:
    if line is None or not os.path.isabs(path) or not os.path.isfile(path):
        return None
    linecache.checkcache(path)
    return line_of(linecache.getline(path, line), 1)


def library_at(path: str) -> str | None:
    """The package or shared library that a file is of, unless it only passes calls on."""
    package = re.match(r".*-packages/([^/.]+)", path)
    name = package[1] if package else os.path.basename(path).partition(".")[0]
    passes_on = "/mpi4py/" in path or os.path.basename(path).startswith(_FOREIGN_CALLERS)
    return None if passes_on else name or None


def _demangle_fortran(function: str) -> str:
    """addr2line demangles C++, but not Fortran's module procedures and main program."""
    if function == "MAIN__":
        return "main program"
    # As GNU Fortran spells them, and as Intel's does.
    match = re.fullmatch(r"__(\w+?)_MOD_(\w+)", function) or re.fullmatch(
        r"([a-z]\w*?)_mp_(\w+)_", function
    )
    return function if match is None else f"{match[1]}::{match[2]}"


def _compiled_line(path: str, line: int | None) -> str | None:
    """C and Fortran declare no encoding, and a stray byte in a comment must not hide a line."""
    if line is None or not os.path.isabs(path) or not os.path.isfile(path):
        return None
    with (
        survive(f"reading {path}", OSError),
        open(path, encoding="utf-8-sig", errors="replace") as file,
    ):
        return line_of(next(itertools.islice(file, line - 1, None), ""), 1)
    return None


def _native_site(file: str, line: int | None, caller: str) -> SiteDefinition:
    """Where the source is not to be had, the calling function stands in for it."""
    return SiteDefinition(
        file, line, caller, _compiled_line(file, line) or f"in {caller}"[:_LONGEST_LINE]
    )


def native_sites(binary: str, offsets: list[int]) -> list[SiteDefinition]:
    """The sites of return addresses. Without debug information, a site has no line."""
    name = os.path.basename(binary)
    sites = [_native_site(name, None, f"{name}+{offset:#x}") for offset in offsets]
    # A return address is the instruction after the call.
    addresses = "".join(f"{offset - 1:#x}\n" for offset in offsets)
    command = ["addr2line", "--functions", "--demangle", f"--exe={binary}"]
    output = capture(command, timeout_s=5, stdin=addresses).stdout.splitlines()
    for index, caller, place in zip(range(len(sites)), output[::2], output[1::2], strict=False):
        match = re.match(r"(?!\?\?)(.*):([1-9]\d*)", place)
        if match is not None:
            sites[index] = _native_site(match[1], int(match[2]), _demangle_fortran(caller))
        elif caller != "??":
            sites[index] = _native_site(name, None, _demangle_fortran(caller))
    return sites


def native_frames(binary: str, offsets: list[int]) -> list[tuple[Frame, ...]]:
    """The frames at each return address, outermost first: inlining makes several of one.

    An offset is an address less the object's load bias. This may take seconds.
    """
    library = library_at(binary)
    return [
        (Frame(site.caller, site.file, site.line, site.code, None if site.line else library, True),)
        for site in native_sites(binary, offsets)
    ]
