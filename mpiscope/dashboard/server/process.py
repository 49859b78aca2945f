"""Starts and stops the dashboard's process, for its owner. This module imports no Panel."""

import enum
import logging
import secrets
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from markupsafe import Markup

from mpiscope import _log, _processes
from mpiscope._errors import Error
from mpiscope.dashboard import static
from mpiscope.dashboard.server.address import LOOPBACK, host_in_links
from mpiscope.protocol.dashboard import (
    LAST_REFRESH_S,
    Ready,
    RestartRequest,
    Settings,
    TuneRequest,
    decode,
)

_START_TIMEOUT_S = 90


class _ServerState(enum.Enum):
    STARTING = enum.auto()
    # It has listened. If it is found dead, another is STARTING.
    SERVING = enum.auto()
    CLOSED = enum.auto()


class DashboardProcess:
    """Serves one recording on `address`, until it is closed or its owner dies.

    With `hub_address`, the pages can also change the running job. With `restart`, a hang's banner
    has a button that calls it, on a thread of its own, with the generation that hangs. With `tune`,
    the Variables view has buttons that call it likewise, with the cell of a `TuneRequest`.
    """

    def __init__(
        self,
        path: Path | str,
        hub_address: str | None = None,
        restart: Callable[[int], None] | None = None,
        address: str = LOOPBACK,
        tune: Callable[[str | None], None] | None = None,
    ) -> None:
        self._host = host_in_links(address)
        self._restart, self._tune = restart, tune
        recording = str(Path(path).absolute())
        self._settings = Settings(
            recording, address, "", hub_address, restart is not None, tune is not None
        )
        self._lock = threading.Lock()
        # The owner's standard error may be the watched program's.
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 (it lives until close)
        # Of the server's certificate, if it has one. Known once `url` has returned.
        self.fingerprint = ""
        self._state = _ServerState.STARTING
        self._spawn()

    @property
    def url(self) -> str:
        """The address, with its token. Waits until the server listens, and replaces a dead one."""
        with self._lock:
            if self._state is _ServerState.SERVING and self._process.poll() is not None:
                _log.log.warning("The dashboard ended with status %d", self._process.returncode)
                _processes.stop(self._process)
                self._spawn()
                self._state = _ServerState.STARTING
            token, started = self._settings.token, self._ready
        try:
            ready = started.result(_START_TIMEOUT_S)
        except TimeoutError:
            raise Error(
                f"The dashboard did not start within {_START_TIMEOUT_S} s. The machine or its "
                f"file system may be overloaded: try again. {_log.hint()}"
            ) from None
        with self._lock:
            if ready is None or self._state is _ServerState.CLOSED:
                raise Error(self._why_not_serving())
            if started is self._ready:
                self._state = _ServerState.SERVING
        self.fingerprint = ready.fingerprint
        return f"{'https' if ready.fingerprint else 'http'}://{self._host}:{ready.port}/{token}/"

    def html(self, query: str = "", title: str = "dashboard") -> str:
        """The dashboard in a frame, for a notebook. It opens at the address with this `query`."""
        url = f"{self.url}?{query}" if query else self.url
        port = urlsplit(url).port
        forward = f"ssh -L {port}:127.0.0.1:{port} {socket.gethostname()}"
        # Only the browser can tell whether it reaches the server directly or by Jupyter's proxy.
        connect = static.read("notebook_theme.js") + static.read("frame.js")
        frame = Markup(static.read("frame.html"))
        return str(frame.format(url=url, title=title, forward=forward, connect=connect))

    def close(self) -> None:
        """Open pages are left showing the recording as it is now, so finish that first."""
        with self._lock:
            self._state = _ServerState.CLOSED
            self._stderr.close()
        _processes.stop(self._process, LAST_REFRESH_S + 2)

    def _spawn(self) -> None:
        # A new token each time: browsers have sent the last one to whoever took the old port.
        self._settings = msgspec.structs.replace(self._settings, token=secrets.token_urlsafe(24))
        self._process: subprocess.Popen[bytes] = _processes.spawn(
            "mpiscope.dashboard.server.main",
            msgspec.structs.asdict(self._settings),
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            environment=_processes.KEEP_POLARS_MEMORY,
        )
        # None if the process ends before it listens.
        self._ready: Future[Ready | None] = Future()
        arguments = (self._process.stdout, self._ready)
        threading.Thread(None, self._receive, "mpiscope dashboard", arguments, daemon=True).start()

    def _receive(self, lines: Iterable[bytes], ready: Future[Ready | None]) -> None:
        # `close` closes the pipe under this loop.
        with _log.survive("reading from the dashboard", ValueError, OSError):
            for line in lines:
                with _log.survive("decoding a message", msgspec.DecodeError, level=logging.WARNING):
                    match decode(line):
                        case Ready() as message:
                            ready.set_result(message)
                        case RestartRequest(generation) if self._restart is not None:
                            self._restart(generation)
                        case TuneRequest(cell) if self._tune is not None:
                            self._tune(cell)
        if not ready.done():
            ready.set_result(None)

    def _why_not_serving(self) -> str:
        if self._state is _ServerState.CLOSED:
            return "This dashboard is closed. mpiscope.open(path) shows its recording again."
        self._stderr.seek(0)
        said = self._stderr.read().decode(errors="replace").strip()
        return f"The dashboard could not start. It said:\n{said[-2000:]}"
