"""Which package or library a file belongs to, and whether it is installed or the user's own."""

import functools
import os
import re

from mpiscope.rank.core import PACKAGE_FOLDER

# Through these, Python code calls a C function itself.
_FOREIGN_CALLERS = ("libffi", "_ctypes", "_cffi_backend")
_PACKAGE = re.compile(r".*-packages/([^/.]+)")
_STANDARD_MODULE = re.compile(r"<frozen ([^.>]+)|.*/lib(?:64)?/python3[.\d]+/(?!lib-dyn)([^/.]+)")
_MPISCOPE = re.compile(r".*/(?:mpiscope/(?:rank|mpit)/|(?:lib|_)mpiscope[^/]*$)")
_SYSTEM_PREFIXES = ("", "/usr", "/usr/local")
_FOLDERS_OF_A_PREFIX = re.compile(r"/(?:bin|include|lib|lib64|libexec)(?=/)")
_MARKS_OF_A_PREFIX = ("conda-meta", ".spack", "easybuild", "lib/pkgconfig", "lib64/pkgconfig")
_HEADER = re.compile(r".*/include/(?:\w+-linux-gnu/)?([^/.]+)")
_HEADERS_OF = {"c++": "libstdc++", "bits": "libc", "sys": "libc"}


def library_of(path: str) -> str:
    """The package, the module of Python's standard library, or the binary that a file is of."""
    if _MPISCOPE.match(path) or path.startswith(PACKAGE_FOLDER):
        return "mpiscope"
    if match := _PACKAGE.match(path) or _STANDARD_MODULE.match(path):
        return match[match.lastindex or 0]
    name = re.sub(r"(?:\.|-\d).*", "", os.path.basename(path)).strip("[]")
    return "python" if re.fullmatch(r"(?:lib)?python\d?", name) else name or "unknown"


def library_at(path: str) -> str | None:
    """The package or shared library that a file is of, unless it only passes calls on."""
    passes_on = "/mpi4py/" in path or os.path.basename(path).startswith(_FOREIGN_CALLERS)
    return None if passes_on or not path else library_of(path)


@functools.cache
def is_installed(path: str) -> bool:
    """Whether a binary or a header is of the system, of a package, or of a compiler's cache."""
    path = os.path.normpath(path)
    if _PACKAGE.match(path) or _MPISCOPE.match(path) or "/.cache/" in path:
        return True
    prefixes = [path[: folder.start()] for folder in _FOLDERS_OF_A_PREFIX.finditer(path)]
    return "/include/c++/" in path or any(
        prefix in _SYSTEM_PREFIXES
        or any(os.path.isdir(f"{prefix}/{mark}") for mark in _MARKS_OF_A_PREFIX)
        for prefix in prefixes
    )


def library_of_header(path: str) -> str:
    match = _HEADER.match(os.path.normpath(path))
    return library_of(path) if match is None else _HEADERS_OF.get(match[1], match[1])
