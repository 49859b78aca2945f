"""Having the dynamic loader bring the probe into a program."""

import os
import tempfile
from pathlib import Path

from mpiscope.probe import files

# A Unix socket's path has room for 107 bytes.
_LONGEST_TEMPORARY_DIRECTORY = 70


def private_directory() -> Path:
    """Makes one, at a path that suits both a socket and LD_PRELOAD."""
    usual = tempfile.gettempdir()
    is_plain = usual.isprintable() and not {" ", ":"} & set(usual)
    fits = is_plain and len(os.fsencode(usual)) <= _LONGEST_TEMPORARY_DIRECTORY
    return Path(tempfile.mkdtemp(prefix="mpiscope-", dir=usual if fits else "/tmp"))


def boot_library_in(private: Path) -> str:
    """The library's path or, since the loader splits its list at spaces and colons, a link's."""
    library = files.boot_library()
    if not {" ", ":"} & set(str(library)):
        return str(library)
    if not (link := private / library.name).is_symlink():
        link.symlink_to(library)
    return str(link)


def environment(library: str) -> dict[str, str]:
    return {
        "LD_PRELOAD": " ".join(filter(None, [os.environ.get("LD_PRELOAD"), library])),
        # GCC's AddressSanitizer would refuse any preloaded library. The user's options win.
        "ASAN_OPTIONS": f"verify_asan_link_order=0:{os.environ.get('ASAN_OPTIONS', '')}",
    }
