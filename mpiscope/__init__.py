"""See what an MPI program is doing while it does it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mpiscope._errors import Error, IncompleteWarning
    from mpiscope._recording import Recording, compare, open, scaling
    from mpiscope._scope import Scope
    from mpiscope._starting import attach, start
    from mpiscope.analysis.finding import Finding
    from mpiscope.probe.files import get_include
    from mpiscope.rank.regions import region
    from mpiscope.rank.tool import Tool

__all__ = [
    "Error",
    "Finding",
    "IncompleteWarning",
    "Recording",
    "Scope",
    "Tool",
    "attach",
    "compare",
    "get_include",
    "open",
    "region",
    "scaling",
    "start",
]

# Ranks import this package too, and must not pay for Polars or ipyparallel.
_HOMES = {
    "Error": "_errors",
    "Finding": "analysis.finding",
    "IncompleteWarning": "_errors",
    "Recording": "_recording",
    "Scope": "_scope",
    "Tool": "rank.tool",
    "attach": "_starting",
    "compare": "_recording",
    "get_include": "probe.files",
    "open": "_recording",
    "region": "rank.regions",
    "scaling": "_recording",
    "start": "_starting",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mpiscope' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"mpiscope.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__
