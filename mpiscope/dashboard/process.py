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
from mpiscope.dashboard.address import LOOPBACK, host_in_links
from mpiscope.dashboard.frame import frame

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
        self._token = secrets.token_urlsafe(24)
        self._port: int | None = None
        self._starting = threading.Lock()
        # The owner's standard error may be the watched program's.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives until close)
        settings = {
            "path": str(Path(path).absolute()),
            "control_address": control_address,
            "address": address,
            "token": self._token,
            "restarts": restart is not None,
        }
        self._process = _processes.spawn(
            "mpiscope.dashboard.server", settings, stdout=subprocess.PIPE, stderr=self._log
        )

    @property
    def url(self) -> str:
        """The address, with its token. Waits until the server listens."""
        with self._starting:
            if self._port is None:
                self._port = self._read_port()
                if self._restart is not None:
                    threading.Thread(
                        target=self._obey, name="mpiscope restart", daemon=True
                    ).start()
        return f"http://{self._host}:{self._port}/{self._token}/"

    def html(self) -> str:
        """The dashboard in a frame, for a notebook."""
        return frame(self.url)

    def close(self) -> None:
        _processes.stop(self._process)
        self._log.close()

    def _obey(self) -> None:
        assert self._process.stdout is not None
        assert self._restart is not None
        # `close` closes the pipe under this loop.
        with contextlib.suppress(ValueError, OSError):
            for line in self._process.stdout:
                if line.startswith(b"restart "):
                    self._restart(int(line.split()[1]))

    def _read_port(self) -> int:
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
        return int(line)
