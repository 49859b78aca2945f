"""What a user gives as a tool, checked and put in a form that can be sent to engines."""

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
class Recipe:
    """How to make a tool again: a spec's source, or a Python tool as it was when it was added."""

    source: str | bytes
    options: Mapping[str, Any]


def check_tools(given: Sequence[AnyTool]) -> tuple[AnyTool, ...]:
    """Refuses what is known to be wrong before anything starts."""
    if isinstance(given, str) or not isinstance(given, Sequence):
        raise Error(f"tools must be a list, as in tools=[{given!r}].")
    for tool in given:
        recipe_of(tool, {})
    return tuple(given)


def native(given: Sequence[AnyTool]) -> list[str]:
    """The tools that the probe loads by itself, as specs."""
    return [tool_specs.resolve(tool) for tool in given if not isinstance(tool, Tool)]


def recipe_of(tool: AnyTool, options: Mapping[str, Any]) -> Recipe:
    if isinstance(tool, type) and issubclass(tool, Tool):
        raise Error(f"Give an instance of the tool, as in {tool.__name__}(), not its class.")
    if not isinstance(tool, Tool):
        source, own = tool_specs.split(tool_specs.resolve(tool))
        return Recipe(source, {**own, **options})
    hooks_of(tool)
    try:
        return Recipe(cloudpickle.dumps(tool), options)
    except Exception as error:
        raise Error(
            f"The tool {name_of(tool)} cannot be copied to the engines: {error}. Make that object "
            "in its initialize method."
        ) from None
