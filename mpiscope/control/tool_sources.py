"""Checks what a user gives as a tool, and puts it in a form that can be sent to ranks."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from mpiscope._errors import Error
from mpiscope.protocol import tool_specs
from mpiscope.rank.tool import Tool, hooks_of, name_of

AnyTool = str | os.PathLike[str] | Tool


@dataclass(frozen=True)
class ToolSource:
    """What a rank makes a tool from. It is kept, so that a restart can make the tool again."""

    # A built-in's name, a library's path, or a Python tool, pickled as it was when it was added.
    code: str | bytes
    options: Mapping[str, Any]


def check_tools(given: Sequence[AnyTool]) -> list[str]:
    """Raises if they are sure to be refused. Gives the specs of those that the probe can load."""
    if isinstance(given, str) or not isinstance(given, Sequence):
        raise Error(f"tools must be a list, as in tools=[{given!r}].")
    for tool in given:
        source_of(tool, {})
    return [tool_specs.resolve(tool) for tool in given if not isinstance(tool, Tool)]


def source_of(tool: AnyTool, options: Mapping[str, Any]) -> ToolSource:
    if isinstance(tool, type) and issubclass(tool, Tool):
        raise Error(f"Give an instance of the tool, as in {tool.__name__}(), not its class.")
    if not isinstance(tool, Tool):
        source, own = tool_specs.split(tool_specs.resolve(tool))
        return ToolSource(source, {**own, **options})
    hooks_of(tool)
    try:
        return ToolSource(cloudpickle.dumps(tool), options)
    except Exception as error:
        raise Error(
            f"The tool {name_of(tool)} cannot be copied to the engines: {error}. Make that object "
            "in its initialize method."
        ) from None
