"""The client's side of cells: their numbers, their sources, and the %%px magic."""

import functools
import linecache
from collections.abc import Callable
from typing import Any

import ipyparallel as ipp
import IPython

from mpiscope._errors import Error
from mpiscope._log import say
from mpiscope.rank.cells import CELL_KEY, OWN_LABEL

Sources = dict[str, tuple[str, str]]


def current_shell() -> Any:
    return IPython.get_ipython()  # type: ignore[attr-defined, no-untyped-call, unused-ignore]


def after_each_cell(callback: Callable[[Any], None]) -> Callable[[], None]:
    """Has IPython, if it runs, call back with each cell's result. Gives what ends that."""
    if (shell := current_shell()) is None:
        return lambda: None
    shell.events.register("post_run_cell", callback)
    return functools.partial(shell.events.unregister, "post_run_cell", callback)


def running_cell() -> Any:
    """IPython's record of the cell that now runs in this process, if any."""
    shell = current_shell()
    return None if shell is None else shell.displayhook.exec_result


def is_rerun(earlier: Any, now: Any) -> bool:
    """Whether two records are different runs of one cell, edited or not."""
    if earlier is None or now is None or earlier is now:
        return False
    if earlier.info.cell_id and now.info.cell_id:
        return bool(earlier.info.cell_id == now.info.cell_id)
    return bool(earlier.info.raw_cell == now.info.raw_cell)


def activate(client: Any, keep_settings: bool = False) -> None:
    """Points %%px at the client. With `keep_settings`, a magic that already does so stays."""
    shell = current_shell()
    if shell is None:
        return
    if not keep_settings or _px_client(shell) is not client:
        client.activate()


def deactivate(client: Any) -> None:
    """If %%px points at this client, whose engines are gone, makes it say so."""
    shell = current_shell()
    if shell is not None and _px_client(shell) is client:
        shell.register_magic_function(_refuse, "line_cell", "px")
        shell.register_magic_function(_refuse, "line", "autopx")


def _px_client(shell: Any) -> Any:
    magics = getattr(shell.find_cell_magic("px"), "__self__", None)
    return getattr(getattr(magics, "view", None), "client", None)


class ScopeClosedError(Error):
    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of its own frames, which would bury the message."""
        return [f"mpiscope.Error: {self}"]


def _refuse(line: str, cell: str | None = None) -> None:
    """Runs nothing, because its scope is closed. mpiscope.start(n) starts new engines."""
    raise ScopeClosedError(
        "The scope is closed, so %%px has no engines. mpiscope.start(n) starts new ones."
    )


class CellOutput:
    """Prints messages, from any thread, under the cell that runs now or ran last."""

    def __init__(self) -> None:
        self._shell = current_shell()
        self._kernel = getattr(self._shell, "kernel", None)
        self._request = None
        if self._kernel is not None:
            self._remember_cell()
            self._shell.events.register("pre_run_cell", self._remember_cell)

    def close(self) -> None:
        if self._kernel is not None:
            self._shell.events.unregister("pre_run_cell", self._remember_cell)
            self._kernel = None

    def say(self, message: str) -> None:
        if (kernel := self._kernel) is None:
            say(message)
        else:
            # A thread's print goes under the cell that started the thread.
            content = {"name": "stderr", "text": f"mpiscope: {message}\n"}
            kernel.session.send(kernel.iopub_socket, "stream", content, parent=self._request)

    def _remember_cell(self, info: Any = None) -> None:
        self._request = self._shell.kernel.get_parent()


class CellLabeler:
    """Until closed, numbers the cells that a client sends, and records the notebook's sources.

    It also says when an engine skips a cell, which ipyparallel does not count as an error.
    """

    def __init__(
        self, client: Any, add_sources: Callable[[Sources], None], say: Callable[[str], None]
    ) -> None:
        self._client = client
        self._add_sources, self._say = add_sources, say
        self._skipped: set[int] = set()
        self._shared: dict[str, int] = {}
        self._count = 0
        # How many the client has sent, other than mpiscope's own.
        self.requests = 0
        self._code: str | None = None
        # What each cell last sent, by the label that the engines give it.
        self.cells: dict[str, str] = {}
        self._receivers: set[bytes | None] = set()
        client.send_execute_request = functools.partial(self._execute, client.send_execute_request)
        client.send_apply_request = functools.partial(self._apply, client.send_apply_request)

    def close(self) -> None:
        del self._client.send_execute_request, self._client.send_apply_request

    def _execute(self, send: Any, socket: Any, code: str, *args: Any, **options: Any) -> Any:
        self.requests += 1
        number = self._number(code, options.get("ident"))
        self.cells[f"cell {number}"] = code
        options["metadata"] = {**(options.get("metadata") or {}), CELL_KEY: number}
        reply = send(socket, code, *args, **options)
        reply.add_done_callback(functools.partial(self._report_if_skipped, number))
        return reply

    def _report_if_skipped(self, number: int, reply: Any) -> None:
        if isinstance(reply.result(), ipp.error.TaskAborted) and number not in self._skipped:
            self._skipped.add(number)
            self._say(
                f"Not every engine ran cell {number}. An engine skips a queued cell if the one "
                "before it fails there, or if it is aborted."
            )

    def _number(self, code: str, receiver: bytes | None) -> int:
        cell = running_cell()
        if cell is not None and cell.execution_count is not None:
            self._count, self._code = cell.execution_count, None
        elif code != self._code or receiver in self._receivers:
            # A cell goes out as one request an engine, and has one number on all of them.
            self._count, self._code, self._receivers = self._count + 1, code, set()
        self._receivers.add(receiver)
        return self._count

    def _apply(self, send: Any, *args: Any, **options: Any) -> Any:
        """An applied function arrives as bytecode, and its engine cannot read the source."""
        self.requests += (options.get("metadata") or {}).get("label") != OWN_LABEL
        shell = current_shell()
        if shell is not None and shell.compile._filename_map != self._shared:
            cells = dict(shell.compile._filename_map)
            self._add_sources(
                {
                    filename: (f"cell {number}", "".join(linecache.getlines(filename)))
                    for filename, number in cells.items() - self._shared.items()
                }
            )
            self._shared = cells
        return send(*args, **options)
