"""The formats to export to. The command line lists them, so this imports nothing large."""

import enum
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from mpiscope._errors import Error

if TYPE_CHECKING:
    from mpiscope.export.trace import Trace


class FormatWriter(Protocol):
    """What the module of a format defines."""

    HOW_TO_OPEN: str

    def write(self, trace: "Trace", path: Path) -> str:
        """Makes `path` through `new_file` or `new_directory`, and says what it has put there."""


class Format(enum.StrEnum):
    """Each value is the name of a module in this package."""

    PERFETTO = "perfetto"
    OTF2 = "otf2"
    SPEEDSCOPE = "speedscope"
    CSV = "csv"

    def writer(self) -> FormatWriter:
        try:
            return importlib.import_module(f"mpiscope.export.{self}")
        except ModuleNotFoundError as error:
            if self is not Format.OTF2 or error.name != "otf2":
                raise
            raise Error(
                "This format needs the package otf2, which is not installed. Install mpiscope "
                "with the extra mpiscope[otf2], or run `pip install otf2`."
            ) from None
