"""The formats to export to. The command line lists them, so this imports nothing large."""

import enum
import importlib
from typing import TYPE_CHECKING, BinaryIO, Protocol

if TYPE_CHECKING:
    from mpiscope.export.trace import Trace


class FormatWriter(Protocol):
    """What the module of a format defines."""

    HOW_TO_OPEN: str

    def write(self, trace: "Trace", file: BinaryIO) -> None: ...


class Format(enum.StrEnum):
    """Each value is the name of a module in this package."""

    PERFETTO = "perfetto"

    def writer(self) -> FormatWriter:
        return importlib.import_module(f"mpiscope.export.{self}")
