"""Starts and ends a run's hub and relay, and tells ranks how to reach them."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mpiscope import _processes
from mpiscope._errors import Error
from mpiscope.collect.client import network
from mpiscope.collect.client.hub_client import HubClient, NoAnswerError
from mpiscope.probe import files
from mpiscope.protocol import tool_specs, wire
from mpiscope.protocol.ticket import RESIDENT, VARIABLE, Ticket

_RING_RECORDS = range(16, 2**24 + 1)
_START_S = 60.0
_CLOSE_S = 60.0
_FIRST_CONTACT_S = 8.0
# How long the end of a run waits for a relay that is stopped or cut off.
_SILENCE_S = 20.0
# A Unix socket's path has room for 107 bytes.
_LONGEST_TEMPORARY_DIRECTORY = 70
# Polars would otherwise take every core at once, from ranks too.
_HUB_ENVIRONMENT = {"POLARS_MAX_THREADS": "1", **_processes.KEEP_POLARS_MEMORY}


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


def _private_directory() -> Path:
    """At a path that suits both a socket and LD_PRELOAD."""
    usual = tempfile.gettempdir()
    fits = len(os.fsencode(usual)) <= _LONGEST_TEMPORARY_DIRECTORY and not {" ", ":"} & set(usual)
    return Path(tempfile.mkdtemp(prefix="mpiscope-", dir=usual if fits else "/tmp"))


class Collector(HubClient):
    """Hub and relay end by themselves, and close the recording, if this process dies.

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
    ) -> None:
        self._ring = _ring_setting()
        self._boot_library = files.boot_library()
        self._size = size
        self._generation = 0
        self._ready = self._closed = False
        listener = network.listen(hub_address, spans_nodes)
        # An address, "*" for all, or None.
        self.listens_on = None if listener is None else listener.host
        self._directory = _private_directory()
        super().__init__(f"ipc://{self._directory}/hub", lambda: self._hub.poll() is None)
        self._path, self._tally_path = path, self._directory / "tally"
        self._origin_ns = time.monotonic_ns()
        started = time.strftime("%Y-%m-%dT%H:%M:%S%z")
        remote, for_hub = (None, None) if listener is None else network.make_keys(listener)
        name = f"mpiscope-{secrets.token_hex(12)}"
        self.ticket = Ticket(name, socket.gethostname(), f"{self._directory}/relay", remote)
        hub = {
            "path": str(path),
            "info": {"started": started, "size": size, "budget_bytes": budget_bytes, **info},
            "size": size,
            "budget_bytes": budget_bytes,
            "control_address": self._address,
            "relay_address": f"ipc://{self.ticket.path}",
            "network": for_hub,
            "origin_ns": self._origin_ns,
            "run_directory": str(self._directory),
        }
        with contextlib.ExitStack() as handed:
            ports = () if listener is None else (handed.enter_context(listener.server).fileno(),)
            self._hub = _processes.spawn(
                "mpiscope.collect.hub.main", hub, pass_fds=ports, environment=_HUB_ENVIRONMENT
            )
        # Listening here lets ranks hand over their segments before the relay is up.
        with socket.socket(socket.AF_UNIX) as door:
            door.bind(f"\0{name}{RESIDENT}")
            door.listen(socket.SOMAXCONN)
            relay = {
                "listener": door.fileno(),
                "ticket": self.ticket.to_text(),
                "tally_path": str(self._tally_path),
            }
            self._relay = _processes.spawn(
                "mpiscope.collect.relay.main", relay, pass_fds=(door.fileno(),)
            )

    def wait_until_ready(self) -> None:
        """Returns once the recording can be opened."""
        if not self._ready:
            super().ask(wire.Update(), _START_S)
            self._ready = True

    def ask(self, message: wire.FromOwner, timeout_s: float = 0.0) -> wire.Answer:
        self.wait_until_ready()
        return super().ask(message, timeout_s)

    @property
    def control_address(self) -> str:
        self.wait_until_ready()
        return self._address

    def attach_settings(self) -> dict[str, str]:
        """For `engine.probe.attach`, in a process that already runs."""
        generation = str(self._generation)
        return {VARIABLE: self.ticket.to_text(), "MPISCOPE_GENERATION": generation, **self._ring}

    def rank_environment(self, tools: Sequence[str] = ()) -> dict[str, str]:
        """What to add to a launcher's environment. `tools` replaces the user's MPISCOPE_TOOLS."""
        preload = self._boot_library
        if {" ", ":"} & set(str(preload)):
            # The loader splits its list at both, and knows no quoting.
            preload = self._directory / preload.name
            with contextlib.suppress(FileExistsError):
                preload.symlink_to(self._boot_library)
        listed = tools or [each for each in os.environ.get("MPISCOPE_TOOLS", "").split(",") if each]
        return self.attach_settings() | {
            "LD_PRELOAD": " ".join(filter(None, [os.environ.get("LD_PRELOAD"), str(preload)])),
            "MPISCOPE_PACKAGE": str(Path(__file__).parents[2]),
            "MPISCOPE_TOOLS": ",".join(map(tool_specs.resolve, listed)),
        }

    def sync(self, timeout_s: float = 5.0) -> list[int]:
        try:
            return super().sync(timeout_s)
        except NoAnswerError:
            return list(range(self._size or 1))

    def unseen_ranks(self) -> list[int]:
        """Those that no relay has reported, after waiting for new ones to call."""
        try:
            return self.ask(wire.Sync(_FIRST_CONTACT_S), _FIRST_CONTACT_S).unseen
        except NoAnswerError:
            return []

    def add_sources(self, sources: Mapping[str, tuple[str, str]]) -> None:
        """A label and a text for each file name. Only the lines that call MPI are recorded."""
        self._tell(wire.Update(sources=dict(sources)))

    def expect_end(self) -> None:
        """Says that the engines are about to be stopped on purpose."""
        self._tell(wire.ExpectEnd())
        self._tell(wire.Sync(1.0))

    def next_generation(self) -> None:
        self._generation += 1
        self._tell(wire.Update(generation=self._generation))

    def close(self) -> None:
        """Returns once all is read and the recording is closed."""
        if self._closed:
            return
        self._closed = True
        if self._hub.poll() is not None:
            print("mpiscope: the hub has died, so the recording stops early.", file=sys.stderr)
        try:
            with contextlib.suppress(NoAnswerError, subprocess.TimeoutExpired):
                self.ask(wire.Stop(_SILENCE_S, self._relay.poll() is None), _SILENCE_S)
                self._hub.wait(_CLOSE_S + _SILENCE_S)
        finally:
            _processes.stop(self._relay)
            _processes.stop(self._hub, 1.0)
            self._count_gap()
            shutil.rmtree(self._directory, ignore_errors=True)

    def _count_gap(self) -> None:
        """Without a tally or a disk that takes it, the recording still says that it stops early."""
        if self._hub.returncode == 0:
            return
        from mpiscope.collect.client.unrecorded import count_unrecorded

        with contextlib.suppress(Error, OSError, ValueError):
            tally = json.loads(self._tally_path.read_text())
            count_unrecorded(self._path, tally, time.monotonic_ns() - self._origin_ns)
