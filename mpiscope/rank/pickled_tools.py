"""Rebuilds, in an engine, a Python tool that was pickled in the notebook."""

import pickle
import sys
import types
from collections.abc import Mapping
from typing import Any

from mpiscope._errors import Error
from mpiscope.rank import probe
from mpiscope.rank.core import describe_error
from mpiscope.rank.tool import has_serve


class _Globals(dict[str, Any]):
    """The globals that were pickled with a tool. Any other name is looked up in the engine."""

    def __missing__(self, name: str) -> Any:
        return sys.modules["IPython"].get_ipython().user_ns[name]


def _share_engine_globals(kind: type) -> None:
    """Lets the methods that were defined in the notebook use the engine's variables."""
    for each in kind.__mro__:
        for name, method in list(vars(each).items()) if each.__module__ == "__main__" else ():
            if isinstance(method, types.FunctionType) and method.__module__ == "__main__":
                names = _Globals(method.__globals__)
                rebound = types.FunctionType(
                    method.__code__, names, name, method.__defaults__, method.__closure__
                )
                rebound.__kwdefaults__ = method.__kwdefaults__
                setattr(each, name, rebound)


def prepare_pickled(
    key: str, pickled: bytes, options: Mapping[str, Any], origin: str, ranks: list[int]
) -> tuple[int, str | None]:
    """As `PrepareTool` does, between cells. Returns the rank, and its refusal if there is one."""
    agent = probe.current_agent()
    assert agent is not None
    stack, rank = agent.stack, agent.probe.rank
    try:
        if rank in ranks:
            stack.core.mpiscope_bring_up_tools()
            tool = pickle.loads(pickled)
            _share_engine_globals(type(tool))
            stack.prepared[key] = stack.prepare_python(tool, options, origin)
            if has_serve(tool) and rank == min(ranks) and stack.core.mpiscope_reserved_size():
                message = pickle.dumps((pickled, dict(options)))
                stack.core.mpiscope_send_python_tool(message, len(message))
    except Error as error:
        return rank, str(error)
    except Exception as error:
        return rank, f"The tool cannot be rebuilt in the engine: {describe_error(error).message}"
    return rank, None
