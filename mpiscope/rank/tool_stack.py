"""Carries out the commands that change this rank's tool stack, and loads Python tools."""

import ctypes
import functools
import os
import sys
from collections.abc import Mapping
from typing import Any

from mpiscope._errors import Error
from mpiscope.probe import files
from mpiscope.protocol import commands, notes, tool_specs
from mpiscope.protocol.tool_layers import Layer, check_position, why_fixed
from mpiscope.rank import tool_files
from mpiscope.rank.core import Probe, describe_error
from mpiscope.rank.tool import (
    Tool,
    has_serve,
    hooks_of,
    name_of,
    publish_additions,
    set_options,
    without_reserved_ranks,
)

_KINDS = ("builtin", "c", "pmpi", "python")
_PROBLEM_BYTES = 1024

# Never freed: a call in flight may reach a hook long after its tool was removed.
_all_hooks: list[object] = []


class ToolStack:
    """The tool stack of this rank. The core holds it, and knows each tool by a number."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        # These calls run tools' code and wait for the stack's lock, so they release the GIL.
        self.core = probe.waiting
        self.core.mpiscope_layer.restype = self.core.mpiscope_tool_name.restype = ctypes.c_char_p
        self.core.mpiscope_place_tool.restype = ctypes.c_bool
        self.python_tools: dict[int, Tool] = {}
        # The numbers of tools that wait for `CommitTool`, by key.
        self.prepared: dict[str, int] = {}

    def handle(self, command: commands.StackCommand[Any]) -> object:
        """Carries out a command, and returns its result."""
        match command:
            case commands.ListTools():
                return self.layers()
            case commands.PrepareTool(key, spec):
                self.prepare(key, spec)
            case commands.CommitTool(key, position):
                return self.commit(key, position)
            case commands.DiscardTool(key):
                if key in self.prepared:
                    self._withdraw_additions(self.prepared.pop(key))
            case commands.MoveTool(name, position):
                number = self._changeable(name)
                check_position(position, len(self.layers()))
                self.core.mpiscope_place_tool(number, position)
            case commands.EnableTool(name, enabled):
                self.core.mpiscope_enable_tool(self._changeable(name), enabled)
            case commands.RemoveTool(name):
                self.core.mpiscope_remove_tool(self._changeable(name))
            case _:
                raise NotImplementedError(command)
        return None

    def layers(self) -> list[Layer]:
        self.core.mpiscope_bring_up_tools()
        found: list[Layer] = []
        numbers = (ctypes.c_int * 3)()
        while name := self.core.mpiscope_layer(len(found) + 1, numbers):
            found.append(Layer(os.fsdecode(name), numbers[0], _KINDS[numbers[1]], bool(numbers[2])))
        return found

    def _changeable(self, name: str) -> int:
        """The number of a tool. Raises unless it may be moved, switched or removed."""
        layer = next((layer for layer in self.layers() if layer.name == name), None)
        if (problem := why_fixed(name, layer)) is not None:
            raise Error(problem)
        assert layer is not None
        return layer.number

    def prepare(self, key: str, spec: str) -> None:
        self.core.mpiscope_bring_up_tools()
        problem = ctypes.create_string_buffer(_PROBLEM_BYTES)
        number = self.core.mpiscope_prepare_tool(os.fsencode(spec), problem)
        self.prepared[key] = _checked(number, problem)

    def prepare_python(self, tool: Tool, options: Mapping[str, Any], origin: str) -> int:
        hooks: dict[str | None, Any] = dict(hooks_of(tool).items())
        set_options(tool, options)
        try:
            with self.probe.internal_calls():
                tool.initialize()
        except Exception as error:
            why = describe_error(error).message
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
            has_serve(tool),
            problem,
        )
        self.python_tools[_checked(number, problem)] = tool
        if has_serve(tool) and self.probe.rank == 0 and not self.core.mpiscope_reserved_size():
            print(f"mpiscope: {without_reserved_ranks(tool)}", file=sys.stderr)
        # The core calls this entry when a hook raises.
        hooks[None] = functools.partial(self.switch_off, number)
        _all_hooks.append(hooks)
        try:
            publish_additions(tool, self.core, os.fsdecode(self.core.mpiscope_tool_name(number)))
        except Error:
            self._withdraw_additions(number)
            raise
        return int(number)

    def _withdraw_additions(self, number: int) -> None:
        """Takes back what a tool that never entered the stack has added to MPI_T."""
        self.core.mpiscope_retire(self.core.mpiscope_tool_name(number))

    def switch_off(self, number: int, error: BaseException) -> None:
        traceback = describe_error(error).traceback
        self.probe.note(notes.ToolErrorNote(number, traceback))
        layer = next((each for each in self.layers() if each.number == number), None)
        if layer is not None and layer.enabled:
            self.core.mpiscope_enable_tool(number, False)
            print(
                f"mpiscope: the tool {layer.name} raised on rank {self.probe.rank}, and is "
                f"switched off there.\n{traceback}",
                end="",
                file=sys.stderr,
            )

    def commit(self, key: str, position: int | None) -> str:
        number = self.prepared.pop(key)
        if not self.core.mpiscope_place_tool(number, position or 0):
            self._withdraw_additions(number)
            raise Error("The stack is full. Remove a tool first.")
        return next(layer.name for layer in self.layers() if layer.number == number)

    def on_change(self, number: int) -> None:
        """Tells a Python tool that the stack has changed."""
        if (tool := self.python_tools.get(number)) is not None:
            try:
                tool.stack_changed()
            except Exception as error:
                self.switch_off(number, error)

    def load_at_launch(self, spec: str, position: int) -> None:
        """Adds the one tool that a Python file defines. Ends the process if it is refused."""
        path, options = tool_specs.split(spec)
        with tool_files.exiting_if_refused(path):
            number = self.prepare_python(tool_files.load(path), options, "listed at launch")
        self.core.mpiscope_place_tool(number, position)


def _checked(number: int, problem: ctypes.Array[ctypes.c_char]) -> int:
    if number < 0:
        raise Error(os.fsdecode(problem.value) + ".")
    return number
