"""Changes to this rank's tool stack, for the notebook and the dashboard."""

import ctypes
import functools
import os
import runpy
import sys
from collections.abc import Mapping
from typing import Any

from mpiscope._errors import Error
from mpiscope.probe import files
from mpiscope.protocol import tool_specs
from mpiscope.protocol.tool_layers import Layer, check_position, why_fixed
from mpiscope.rank import agent
from mpiscope.rank.probe import Probe, describe_error
from mpiscope.rank.tool import Tool, hooks_of, name_of, publish_additions

_KINDS = ("builtin", "c", "pmpi", "python")
_PROBLEM_BYTES = 1024


class Stack:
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
            with self.probe.internal_calls():
                tool.initialize()
        except Exception as error:
            why = describe_error(error)["error"]
            raise Error(f"The tool {name_of(tool)} is refused: initialize raised {why}") from None
        wrapped = [each.function for each in files.functions() if each.symbol in hooks]
        problem = ctypes.create_string_buffer(_PROBLEM_BYTES)
        number = self.core.mpiscope_prepare_python_tool(
            os.fsencode(tool_specs.join(name_of(tool), options)),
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
            self._retire(number)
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


_stack: Stack | None = None
_all_hooks: list[object] = []


def _checked(number: int, problem: ctypes.Array[ctypes.c_char]) -> int:
    if number < 0:
        raise Error(os.fsdecode(problem.value) + ".")
    return number


def start(probe: Probe) -> None:
    global _stack
    stack = _stack = Stack(probe)
    agent.handle("list_tools", stack.layers)
    agent.handle("prepare_tool", stack.prepare)
    agent.handle("commit_tool", stack.commit)
    agent.handle("discard_tool", stack.discard)
    agent.handle("move_tool", stack.move)
    agent.handle("enable_tool", stack.enable)
    agent.handle("remove_tool", stack.remove)


def current_stack() -> Stack:
    assert _stack is not None
    return _stack


def on_stack_change(number: int) -> None:
    if _stack is not None and (tool := _stack.python_tools.get(number)) is not None:
        try:
            tool.stack_changed()
        except Exception as error:
            _stack.switch_off(number, error)


def load_at_launch(spec: str, position: int) -> None:
    """Puts in the one tool that a Python file defines."""
    stack = current_stack()
    path, options = tool_specs.split(spec)
    try:
        defined = runpy.run_path(path, run_name=path).values()
        classes = [
            each
            for each in defined
            if isinstance(each, type) and issubclass(each, Tool) and each.__module__ == path
        ]
        if len(classes) != 1:
            raise Error(f"it must define one subclass of mpiscope.Tool, not {len(classes)}.")
        number = stack.prepare_python(classes[0](), options, "listed at launch")
    except Exception as error:
        why = error if isinstance(error, Error) else describe_error(error)["error"]
        print(f"mpiscope: the tool {path} is refused: {why}", file=sys.stderr, flush=True)
        # We are inside the program's first MPI call, which no exception can leave.
        os._exit(2)
    stack.core.mpiscope_place_tool(number, position)
