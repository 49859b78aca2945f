"""A notebook's Python tool, as it arrives in an engine."""

import pickle
import sys
import types
from collections.abc import Mapping
from typing import Any

from mpiscope._errors import Error
from mpiscope.rank import probe
from mpiscope.rank.core import describe_error


class _Globals(dict[str, Any]):
    """What a notebook's tool took along, and behind that the engine's own variables."""

    def __missing__(self, name: str) -> Any:
        return sys.modules["IPython"].get_ipython().user_ns[name]


def _let_see_engine(kind: type) -> None:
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
    """In an engine, between cells. Gives the rank, and why it refuses the tool if it does."""
    agent = probe.current_agent()
    assert agent is not None
    stack, rank = agent.stack, agent.probe.rank
    try:
        if rank in ranks:
            stack.layers()
            tool = pickle.loads(pickled)
            _let_see_engine(type(tool))
            stack.prepared[key] = stack.prepare_python(tool, options, origin)
    except Error as error:
        return rank, str(error)
    except Exception as error:
        return rank, f"The tool cannot be rebuilt in the engine: {describe_error(error).message}"
    return rank, None
