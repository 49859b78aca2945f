"""Where the build has put the probe's libraries, its tool header and its list of functions."""

import functools
import importlib.util
import json
from pathlib import Path
from typing import NamedTuple

from mpiscope._errors import Error


class Function(NamedTuple):
    function: int
    symbol: str
    # The symbol without _c, so that both forms of a function share it.
    name: str
    family: str
    timed: bool
    # The name and the C type of each.
    parameters: list[list[str]]


def directory() -> Path:
    # An editable install keeps what was built apart from the sources.
    spec = importlib.util.find_spec("mpiscope.probe._extension")
    if spec is None or spec.origin is None:
        raise Error(
            "mpiscope's probe has not been built for this Python. Install the package with pip, "
            "which needs a C compiler and Python's headers."
        )
    return Path(spec.origin).parent


def boot_library() -> Path:
    return directory() / "libmpiscope_boot.so"


def sampler_library() -> Path:
    return directory() / "libmpiscope_sampler.so"


def core_library(abi: str) -> Path:
    return directory() / f"libmpiscope_{abi}.so"


def get_include() -> str:
    """The directory of `mpiscope_tool.h`, for a C compiler's -I."""
    return str(directory() / "include")


@functools.cache
def functions() -> list[Function]:
    """Every function that the probe wraps, by its number."""
    return [Function(**row) for row in json.loads((directory() / "functions.json").read_bytes())]
