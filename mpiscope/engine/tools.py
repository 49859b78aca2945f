"""Changes to this rank's tool stack, for the notebook and the dashboard."""

import ctypes
import functools
import os
import pickle
import runpy
import sys
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

from mpiscope._errors import Error
from mpiscope.engine import agent, specs
from mpiscope.engine.probe import Probe, describe_error
from mpiscope.engine.tool import Tool, hooks_of, name_of, publish_additions
from mpiscope.probe import files

_KINDS = ("builtin", "c", "pmpi", "python")
_PROBLEM_BYTES = 1024


class Layer(NamedTuple):
    name: str
    number: int
    kind: str
    enabled: bool

    @property
    def is_fixed(self) -> bool:
        return why_fixed(self.name, self) is not None


class _Stack:
    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        # These calls run tools' code and wait for the stack's lock, so they release the GIL.
        self.core = ctypes.CDLL(probe.core_path)
        self.core.mpiscope_layer.restype = ctypes.c_char_p
        self.core.mpiscope_place_tool.restype = ctypes.c_bool
        self.python_tools: dict[int, Tool] = {}
        # Instances that wait for every other rank to accept theirs, by the request's key.
        self.prepared: dict[str, int] = {}

    def layers(self) -> list[Layer]:
        self.core.mpiscope_bring_up_tools()
        found: list[Layer] = []
        facts = (ctypes.c_int * 3)()
        while name := self.core.mpiscope_layer(len(found) + 1, facts):
            found.append(Layer(os.fsdecode(name), facts[0], _KINDS[facts[1]], bool(facts[2])))
        return found

    def movable(self, name: str) -> Layer:
        layer = next((layer for layer in self.layers() if layer.name == name), None)
        if (problem := why_fixed(name, layer)) is not None:
            raise Error(problem)
        assert layer is not None
        return layer

    def prepare(self, key: str, spec: str) -> None:
        self.layers()
        problem = ctypes.create_string_buffer(_PROBLEM_BYTES)
        self.prepared[key] = _checked(
            self.core.mpiscope_prepare_tool(os.fsencode(spec), problem), problem
        )

    def prepare_python(self, tool: Tool, options: Mapping[str, Any], origin: str) -> int:
        hooks: dict[str | None, Any] = dict(hooks_of(tool).items())
        tool.options = {name: value for name, value in options.items() if name != "name"}
        try:
            with self.probe.guest():
                tool.initialize()
        except Exception as error:
            why = describe_error(error)["error"]
            raise Error(f"The tool {name_of(tool)} is refused: initialize raised {why}") from None
        wrapped = [each.function for each in files.functions() if each.symbol in hooks]
        problem = ctypes.create_string_buffer(_PROBLEM_BYTES)
        number = self.core.mpiscope_prepare_python_tool(
            os.fsencode(specs.join(name_of(tool), options)),
            origin.encode(),
            ctypes.c_void_p(id(hooks)),
            ctypes.c_uint64(hash((type(tool).__module__, type(tool).__qualname__))),
            (ctypes.c_uint16 * len(wrapped))(*wrapped),
            len(wrapped),
            problem,
        )
        self.python_tools[_checked(number, problem)] = tool
        hooks[None] = functools.partial(self.switch_off, number)
        # A call in flight may reach a hook long after its tool was removed.
        _all_hooks.append(hooks)
        try:
            publish_additions(tool, self.core, self._name_of(number))
        except Error:
            self._retire(number)
            raise
        return int(number)

    def _name_of(self, number: int) -> str:
        self.core.mpiscope_tool_name.restype = ctypes.c_char_p
        return os.fsdecode(self.core.mpiscope_tool_name(number))

    def _retire(self, number: int) -> None:
        """Takes back what an instance that never got its place has added to MPI_T."""
        self.core.mpiscope_retire(os.fsencode(self._name_of(number)))

    def switch_off(self, number: int, error: BaseException) -> None:
        described = describe_error(error)
        self.probe.note({"kind": "tool_error", "tool": number, "traceback": described["traceback"]})
        layer = next((each for each in self.layers() if each.number == number), None)
        if layer is not None and layer.enabled:
            self.core.mpiscope_enable_tool(number, False)
            print(
                f"mpiscope: the tool {layer.name} raised on rank {self.probe.rank}, and is "
                f"switched off there.\n{described['traceback']}",
                end="",
                file=sys.stderr,
            )

    def commit(self, key: str, position: int | None) -> str:
        number = self.prepared.pop(key)
        if not self.core.mpiscope_place_tool(number, position or 0):
            raise Error("The stack is full. Remove a tool first.")
        return next(layer.name for layer in self.layers() if layer.number == number)

    def discard(self, key: str) -> None:
        if key in self.prepared:
            self._retire(self.prepared.pop(key))

    def move(self, name: str, position: int) -> None:
        number = self.movable(name).number
        check_position(position, len(self.layers()))
        self.core.mpiscope_place_tool(number, position)

    def enable(self, name: str, enabled: bool) -> None:
        self.core.mpiscope_enable_tool(self.movable(name).number, bool(enabled))

    def remove(self, name: str) -> None:
        self.core.mpiscope_remove_tool(self.movable(name).number)


_stack: _Stack | None = None
_all_hooks: list[object] = []


def _checked(number: int, problem: ctypes.Array[ctypes.c_char]) -> int:
    if number < 0:
        raise Error(os.fsdecode(problem.value) + ".")
    return number


def why_fixed(name: str, layer: Layer | None) -> str | None:
    """Why a layer cannot be moved, switched or removed. It is None if the stack lacks it."""
    if name == "recorder":
        return "The recorder is the stack's fixed first layer."
    if layer is None:
        return f"There is no tool named {name} in the stack. stacks() lists the layers."
    if layer.kind == "pmpi":
        return (
            f"{name} is a PMPI library, which expects to see every call from MPI_Init to "
            "MPI_Finalize, so it stays in place. Launch again to change it."
        )
    if (name, layer.kind) == ("expose_mpit", "builtin"):
        return f"{name} has handed out handles that only it knows, so it stays in place."
    return None


def check_position(position: object, last: int) -> None:
    if type(position) is not int or not 1 <= position <= last:
        raise Error(f"The position must be from 1 to {last}, not {position!r}: 0 is the recorder.")


def start(probe: Probe) -> None:
    global _stack
    stack = _stack = _Stack(probe)
    agent.handle("list_tools", stack.layers)
    agent.handle("prepare_tool", stack.prepare)
    agent.handle("commit_tool", stack.commit)
    agent.handle("discard_tool", stack.discard)
    agent.handle("move_tool", stack.move)
    agent.handle("enable_tool", stack.enable)
    agent.handle("remove_tool", stack.remove)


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
    assert _stack is not None
    rank = _stack.probe.rank
    try:
        if rank in ranks:
            _stack.layers()
            tool = pickle.loads(pickled)
            _let_see_engine(type(tool))
            _stack.prepared[key] = _stack.prepare_python(tool, options, origin)
    except Error as error:
        return rank, str(error)
    except Exception as error:
        return rank, f"The tool cannot be rebuilt in the engine: {describe_error(error)['error']}"
    return rank, None


def on_stack_change(number: int) -> None:
    if _stack is not None and (tool := _stack.python_tools.get(number)) is not None:
        try:
            tool.stack_changed()
        except Exception as error:
            _stack.switch_off(number, error)


def load_at_launch(spec: str, position: int) -> None:
    """Puts in the one tool that a Python file defines."""
    assert _stack is not None
    path, options = specs.split(spec)
    try:
        defined = runpy.run_path(path, run_name=path).values()
        classes = [
            each
            for each in defined
            if isinstance(each, type) and issubclass(each, Tool) and each.__module__ == path
        ]
        if len(classes) != 1:
            raise Error(f"it must define one subclass of mpiscope.Tool, not {len(classes)}.")
        number = _stack.prepare_python(classes[0](), options, "listed at launch")
    except Exception as error:
        why = error if isinstance(error, Error) else describe_error(error)["error"]
        print(f"mpiscope: the tool {path} is refused: {why}", file=sys.stderr, flush=True)
        # We are inside the program's first MPI call, which no exception can leave.
        os._exit(2)
    _stack.core.mpiscope_place_tool(number, position)
