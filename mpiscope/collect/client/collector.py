"""Starts and ends a run's hub and relay, and tells ranks how to reach them."""

import contextlib
import logging
import os
import secrets
import shutil
import socket
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from subprocess import Popen
from typing import Any

from mpiscope import _processes
from mpiscope._errors import Error
from mpiscope._log import hint, say, survive
from mpiscope.collect.client import network, preloading
from mpiscope.collect.client.hub_client import HubClient, NoAnswerError
from mpiscope.collect.client.supervisor import HubSupervisor
from mpiscope.probe import files
from mpiscope.protocol import tool_specs
from mpiscope.protocol.client_hub import ExpectEnd, Request, Response, Stop, Sync, Update
from mpiscope.protocol.relay_hub import STREAM_RATE
from mpiscope.protocol.ticket import END_SIGNAL, PRESTARTED_SUFFIX, VARIABLE, Ticket
from mpiscope.recording import directory

DEFAULT_SAMPLE_RATE = 100
_RING_RECORDS = range(16, 2**24 + 1)
_START_S = 60.0
_CLOSE_S = 60.0
_FIRST_CONTACT_S = 8.0
# How long the end of a run waits for a relay that is stopped or cut off.
_SILENCE_S = 20.0


def _ring_setting() -> dict[str, str]:
    text = os.environ.get("MPISCOPE_RING_RECORDS")
    if not text:
        return {}
    if not text.isdecimal() or int(text) not in _RING_RECORDS:
        raise Error(
            f"MPISCOPE_RING_RECORDS must be a whole number from {_RING_RECORDS[0]} to "
            f"{_RING_RECORDS[-1]}, not {text!r}."
        )
    return {"MPISCOPE_RING_RECORDS": str(int(text))}


def _stream_setting() -> dict[str, int]:
    text = os.environ.get("MPISCOPE_STREAM_RATE")
    if not text:
        return {}
    if not text.isdecimal() or len(text) > 15:
        raise Error(
            "MPISCOPE_STREAM_RATE must be a whole number of records a second, such as "
            f"{STREAM_RATE}, not {text!r}."
        )
    return {"stream_rate": int(text)}


def _listen(path: str, held: contextlib.ExitStack) -> tuple[int, str]:
    server = held.enter_context(socket.socket(socket.AF_UNIX))
    server.bind(path)
    server.listen(socket.SOMAXCONN)
    server.setblocking(False)
    return server.fileno(), path


class Collector(HubClient):
    """Owns a hub and a relay, which close the recording by themselves if this process dies.

    The hub listens on a network only if the job `spans_nodes`, or if `hub_address` is given.
    """

    def __init__(
        self,
        path: Path,
        info: dict[str, Any],
        size: int | None,
        budget_bytes: int,
        hub_address: str | None = None,
        spans_nodes: bool = False,
        sample_rate: int = DEFAULT_SAMPLE_RATE,
        check: bool = False,
    ) -> None:
        self._settings = _ring_setting() | {"MPISCOPE_SAMPLE_RATE": str(sample_rate)}
        self._settings["MPISCOPE_CHECK"] = str(int(check))
        info = _stream_setting() | info
        # A probe that is not built is refused before anything starts.
        files.boot_library()
        self._size = size
        self._generation = 0
        self._closed = False
        # The hub that last responded. Any other is still starting.
        self._answered: Popen[bytes] | None = None
        listener = network.listen(hub_address, spans_nodes)
        # An address, "*" for all, or None.
        self.listens_on = None if listener is None else listener.host
        self._directory = preloading.private_directory()
        super().__init__(f"ipc://{self._directory}/hub", lambda: self._supervisor.is_running())
        self._path, self._counts_path = path, self._directory / "counts"
        self._origin_ns = time.monotonic_ns()
        started = time.strftime("%Y-%m-%dT%H:%M:%S%z")
        remote, for_hub = (None, None) if listener is None else network.make_keys(listener)
        name = f"mpiscope-{secrets.token_hex(12)}"
        self.ticket = Ticket(name, socket.gethostname(), f"{self._directory}/relay", remote)
        info = {"budget_bytes": budget_bytes, "sample_rate": sample_rate, "check": check, **info}
        hub = {
            "path": str(path),
            "info": {"started": started, "size": size, **info},
            "size": size,
            "budget_bytes": budget_bytes,
            "network": for_hub,
            "origin_ns": self._origin_ns,
            "run_directory": str(self._directory),
        }
        self._supervisor = self._start_hub(hub, listener)
        # Listening here lets ranks hand over their segments before the relay is up.
        with socket.socket(socket.AF_UNIX) as server, _processes.signals_blocked():
            server.bind(f"\0{name}{PRESTARTED_SUFFIX}")
            server.listen(socket.SOMAXCONN)
            relay = {
                "server": server.fileno(),
                "ticket": self.ticket.to_text(),
                "counts_path": str(self._counts_path),
            }
            self._relay = _processes.spawn(
                "mpiscope.collect.relay.main", relay, pass_fds=(server.fileno(),)
            )

    def _start_hub(
        self, settings: dict[str, Any], listener: network.ListeningPort | None
    ) -> HubSupervisor:
        """What must outlast a hub that is killed is opened here: sockets, lock and journal."""
        with contextlib.ExitStack() as held:
            ports = [] if listener is None else [held.enter_context(listener.server).fileno()]
            for_clients = _listen(self._address.removeprefix("ipc://"), held)
            for_relays = _listen(self.ticket.path, held)
            held.callback(os.close, lock := directory.lock(self._path))
            journal = [
                held.enter_context(tempfile.TemporaryFile(dir=self._directory)).fileno()
                for _ in range(2)
            ]
            settings = settings | {"for_clients": for_clients, "for_relays": for_relays}
            settings |= {"lock": lock, "journal": journal}
            descriptors = (*ports, for_clients[0], for_relays[0], lock, *journal)
            return HubSupervisor(settings, descriptors, held)

    @property
    def _hub(self) -> Popen[bytes]:
        return self._supervisor.process

    def wait_until_ready(self) -> None:
        """Returns once the recording can be opened."""
        if self._answered is None and not self._closed:
            self.ask(Update())

    def _margin_s(self) -> float:
        return super()._margin_s() + (0 if self._answered is self._hub else _START_S)

    def ask(self, message: Request, timeout_s: float = 0.0) -> Response:
        response = super().ask(message, timeout_s)
        self._answered = self._hub
        return response

    @property
    def client_address(self) -> str:
        self.wait_until_ready()
        return self._address

    def attach_settings(self) -> dict[str, str]:
        """What a process that already runs needs to attach the probe."""
        generation = str(self._generation)
        return {VARIABLE: self.ticket.to_text(), "MPISCOPE_GENERATION": generation} | self._settings

    def rank_environment(self, tools: Sequence[str] = ()) -> dict[str, str]:
        """What to add to a launcher's environment. `tools` replaces the user's MPISCOPE_TOOLS."""
        preload = preloading.environment(preloading.boot_library_in(self._directory))
        listed = tools or [each for each in os.environ.get("MPISCOPE_TOOLS", "").split(",") if each]
        return {
            **self.attach_settings(),
            **preload,
            "MPISCOPE_PACKAGE": str(Path(__file__).parents[2]),
            "MPISCOPE_TOOLS": ",".join(map(tool_specs.resolve, listed)),
        }

    def sync(self, timeout_s: float = 5.0) -> list[int]:
        """Commits all that has happened so far. Gives the ranks whose part may be missing."""
        with survive("syncing the recording", NoAnswerError):
            return sorted(set(self.ask(Sync(timeout_s), timeout_s).silent))
        return list(range(self._size or 1))

    def unseen_ranks(self) -> list[int]:
        """Those that no relay has reported, after waiting for new ones to call."""
        with survive("asking for the unseen ranks", NoAnswerError):
            return self.ask(Sync(_FIRST_CONTACT_S), _FIRST_CONTACT_S).unseen
        return []

    def add_sources(self, sources: Mapping[str, tuple[str, str]]) -> None:
        """A label and a text for each file name. Only the lines that call MPI are recorded."""
        self._tell(Update(sources=dict(sources)))

    def expect_end(self) -> None:
        """Says that the engines are about to be stopped on purpose."""
        self._tell(ExpectEnd())
        self._tell(Sync(1.0))

    def next_generation(self) -> None:
        self._generation += 1
        self._tell(Update(generation=self._generation))

    def close(self) -> None:
        """Returns once all is read and the recording is closed."""
        closed, self._closed = self._closed, True
        if closed:
            return
        try:
            with survive("stopping the hub", NoAnswerError, level=logging.WARNING):
                self.ask(Stop(_SILENCE_S, self._relay.poll() is None), _SILENCE_S)
                self._supervisor.wait(_CLOSE_S + _SILENCE_S)
        finally:
            _processes.stop(self._relay, number=END_SIGNAL)
            self._supervisor.kill()
            self._count_lost_calls()
            shutil.rmtree(self._directory, ignore_errors=True)

    def _count_lost_calls(self) -> None:
        """Adds what a dead hub missed to `drops`. Even without, readers warn of an early end."""
        if self._hub.returncode == 0:
            return
        say(f"the hub has died, so the recording stops early. {hint()}")
        with survive("counting lost calls", OSError, level=logging.WARNING):
            end_ns, counts = time.monotonic_ns() - self._origin_ns, self._counts_path.read_text()
            module = "mpiscope.collect.client.unrecorded"
            _processes.run_module(module, self._path, str(end_ns), stdin=counts)
