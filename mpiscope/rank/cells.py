"""In an ipyparallel engine: tells the probe about each cell and each applied function."""

import contextlib
import functools
import importlib.machinery
import itertools
import linecache
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from mpiscope._log import survive
from mpiscope.protocol.notes import ImportNote
from mpiscope.rank import probe, regions
from mpiscope.rank.core import is_user_file

if TYPE_CHECKING:
    from mpiscope.rank.agent import Agent

# The metadata key that has a request's cell number, and the label of mpiscope's own requests.
CELL_KEY = "mpiscope_cell"
OWN_LABEL = "mpiscope"

_hooks: "_Hooks | None" = None


def describe() -> dict[str, Any]:
    """This engine's rank and host, and whether it was launched under the probe."""
    attached = _hooks is not None and _hooks.attached
    return {
        "world": _world(),
        "launched": probe.current() is not None and not attached,
        "host": os.uname().nodename,
    }


def install(owner: str, settings: dict[str, str] | None, initialize: bool = True) -> int:
    """Follows this engine's cells for the scope `owner`, and returns its rank.

    With `settings`, attaches the probe first.
    """
    global _hooks
    if _hooks is not None:
        # The last scope's process may have been killed, and then nobody else removes its hooks.
        remove(_hooks.owner)
    if not initialize:
        import mpi4py

        mpi4py.rc.initialize = False
        # A preloaded probe starts when the library arrives.
        probe.load_mpi()
    if settings is not None:
        probe.attach(settings)
    if (agent := probe.current_agent()) is None:
        raise RuntimeError("the launcher did not pass LD_PRELOAD and MPISCOPE_* on to this engine")
    # Assigned first, so that `remove` finds them even if adding them fails half way.
    _hooks = _Hooks(agent, owner, attached=settings is not None)
    _hooks.add()
    return agent.probe.rank


def remove(owner: str) -> None:
    """Leaves the engine as `install` found it, unless another scope has taken it over."""
    global _hooks
    if _hooks is None or _hooks.owner != owner:
        return
    hooks, _hooks = _hooks, None
    hooks.remove()
    if hooks.attached:
        probe.detach()


def _world() -> tuple[int, int] | None:
    """Rank and size, if the program has initialized MPI."""
    mpi = sys.modules.get("mpi4py.MPI")
    current = probe.current()
    with contextlib.nullcontext() if current is None else current.internal_calls():
        if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
            return None
        return mpi.COMM_WORLD.Get_rank(), mpi.COMM_WORLD.Get_size()


class _Hooks:
    """Wraps the kernel's methods. IPython's events miss silent cells and applied functions."""

    def __init__(self, agent: "Agent", owner: str, attached: bool) -> None:
        self.owner = owner
        self.attached = attached
        self._agent, self._probe = agent, agent.probe
        self._shell = sys.modules["IPython"].get_ipython()
        self._kernel = self._shell.kernel
        self._undo = contextlib.ExitStack()
        self._unnumbered = itertools.count(1)
        self._cell: str | None = None
        self._keeps_queue = False

    def add(self) -> None:
        # A cell's file name differs from engine to engine, which would split its call sites.
        for number, filename in enumerate(list(self._shell.compile._filename_map), 1):
            text = "".join(linecache.getlines(filename))
            self._probe.label_source(filename, f"earlier cell {number}", text)
        self._wrap(self._kernel, "do_execute", self._execute)
        self._wrap(self._kernel, "do_apply", self._apply)
        self._wrap(self._kernel, "_abort_queues", self._abort_queues)
        self._wrap(self._shell.compile, "cache", self._cache)
        self._follow_imports()
        self._probe.set_sampled(False)
        self._probe.set_state("idle")
        cells = self._agent.cells
        cells.set_engine(functools.partial(self._kernel.io_loop.add_callback, cells.take_turn))
        self._undo.callback(cells.set_engine, None)

    def remove(self) -> None:
        self._undo.close()

    def _wrap(self, target: Any, name: str, wrapper: Any) -> None:
        original = getattr(target, name)
        if name in vars(target):
            self._undo.callback(setattr, target, name, original)
        else:
            self._undo.callback(delattr, target, name)
        setattr(target, name, functools.wraps(original)(functools.partial(wrapper, original)))

    def _follow_imports(self) -> None:
        """A notebook's modules are edited while its engines run, so the relay must be told which
        version each has loaded. The loader asks for a file's stats whenever it loads one."""
        loader: Any = importlib.machinery.SourceFileLoader
        original = loader.path_stats

        def path_stats(instance: Any, path: Any) -> Any:
            if isinstance(path, str) and is_user_file(path):
                with survive("noting an import", OSError):
                    self._probe.note(ImportNote(path, os.stat(path).st_ctime_ns))
            return original(instance, path)

        self._undo.callback(setattr, loader, "path_stats", original)
        loader.path_stats = path_stats

    def _cache(self, original: Any, text: str, *args: Any, **kwargs: Any) -> str:
        filename: str = original(text, *args, **kwargs)
        if self._cell is not None:
            self._probe.label_source(filename, self._cell, text)
        return filename

    async def _execute(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        number = self._kernel.get_parent().get("metadata", {}).get(CELL_KEY)
        if number is None:
            # Another client's cell must not be taken for one of the watching client's.
            number = f"{next(self._unnumbered)} of another client"
        self._cell = f"cell {number}"
        try:
            with self._busy() as errors, regions.region(self._cell):
                reply = await original(*args, **kwargs)
                if reply["status"] == "error":
                    result = self._shell.last_execution_result
                    errors.append(result.error_before_exec or result.error_in_exec)
        finally:
            self._cell = None
        # The kernel calls `_abort_queues` next, unless the cell was silent.
        self._keeps_queue = reply.get("ename") == "KeyboardInterrupt" and not kwargs.get("silent")
        return reply

    def _abort_queues(self, original: Any, *args: Any) -> Any:
        """A rank that is in MPI takes an interrupt late. By then it may have been sent the next
        cell, which the other ranks are running, so it must not skip that."""
        keeps_queue, self._keeps_queue = self._keeps_queue, False
        return None if keeps_queue else original(*args)

    def _apply(self, original: Any, content: Any, buffers: Any, id: str, metadata: Any) -> Any:
        if metadata.get("label") == OWN_LABEL:
            return original(content, buffers, id, metadata)
        with self._busy() as errors:
            reply, result = original(content, buffers, id, metadata)
            if reply["status"] == "error":
                # The kernel has caught it, and showing the traceback left it here.
                errors.append(getattr(sys, "last_value", None))
        return reply, result

    @contextlib.contextmanager
    def _busy(self) -> Iterator[list[BaseException | None]]:
        """Surrounds a cell or an applied function. The block adds its exception to the list."""
        errors: list[BaseException | None] = []
        self._agent.cells.begin_cell()
        self._probe.set_sampled(True)
        self._probe.set_state("busy")
        try:
            yield errors
        finally:
            self._probe.set_sampled(False)
            self._probe.set_state("failed" if errors else "idle", *errors)
            self._agent.cells.end_cell()
