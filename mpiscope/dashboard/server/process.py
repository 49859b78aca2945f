"""The dashboard's process, as its owner sees it. This module imports no Panel."""

import contextlib
import secrets
import select
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from mpiscope import _processes
from mpiscope._errors import Error
from mpiscope.dashboard.server.address import LOOPBACK, host_in_links
from mpiscope.dashboard.server.frame import frame

_START_TIMEOUT_S = 90


class DashboardProcess:
    """Serves one recording on `address`, until it is closed or its owner dies.

    With `control_address`, the pages can also command the ranks. With `restart`, a hang's banner
    has a button that calls it, on a thread of its own, with the generation that hangs.
    """

    def __init__(
        self,
        path: Path | str,
        control_address: str | None = None,
        restart: Callable[[int], None] | None = None,
        address: str = LOOPBACK,
    ) -> None:
        self._host = host_in_links(address)
        self._restart = restart
        self._settings = {
            "path": str(Path(path).absolute()),
            "control_address": control_address,
            "address": address,
            "restarts": restart is not None,
        }
        self._starting = threading.Lock()
        # The owner's standard error may be the watched program's.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives until close)
        # Of the server's certificate, once `url` has been given, if it has one.
        self.fingerprint = ""
        self._url = ""
        self._process: subprocess.Popen[bytes]
        self._spawn()

    @property
    def url(self) -> str:
        """The address, with its token. Waits until the server listens, and replaces a dead one."""
        with self._starting:
            if self._url and self._process.poll() is not None and not self._log.closed:
                _processes.stop(self._process)
                self._spawn()
            if not self._url:
                port, _, self.fingerprint = self._read_greeting().partition(" ")
                scheme = "https" if self.fingerprint else "http"
                self._url = f"{scheme}://{self._host}:{int(port)}/{self._token}/"
                if self._restart is not None:
                    threading.Thread(
                        target=self._obey, name="mpiscope restart", daemon=True
                    ).start()
            return self._url

    def html(self) -> str:
        """The dashboard in a frame, for a notebook."""
        return frame(self.url)

    def close(self) -> None:
        self._log.close()
        _processes.stop(self._process)

    def _spawn(self) -> None:
        # Never an earlier token, which browsers have offered to whoever took the old port.
        self._token = secrets.token_urlsafe(24)
        self._url = ""
        self._process = _processes.spawn(
            "mpiscope.dashboard.server.main",
            self._settings | {"token": self._token},
            stdout=subprocess.PIPE,
            stderr=self._log,
            environment=_processes.KEEP_POLARS_MEMORY,
        )

    def _obey(self) -> None:
        assert self._process.stdout is not None
        assert self._restart is not None
        # `close` closes the pipe under this loop.
        with contextlib.suppress(ValueError, OSError):
            for line in self._process.stdout:
                if line.startswith(b"restart "):
                    self._restart(int(line.split()[1]))

    def _read_greeting(self) -> str:
        output = self._process.stdout
        if output is None or self._log.closed:
            raise Error("This dashboard is closed. mpiscope.open(path) shows its recording again.")
        if not select.select([output], [], [], _START_TIMEOUT_S)[0]:
            raise Error(
                f"The dashboard did not start within {_START_TIMEOUT_S} s. "
                "The machine or its file system may be overloaded: try again."
            )
        line = output.readline()
        if not line:
            self._log.seek(0)
            log = self._log.read().decode(errors="replace").strip()
            raise Error(f"The dashboard could not start. It said:\n{log[-2000:]}")
        return line.decode().strip()
