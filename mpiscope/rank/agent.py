"""The agent: a thread in each Python rank that describes its threads and answers commands.

MPI_T is the executor's, in C. The agent only gives it turns between an engine's cells.
"""

import json
import signal
import threading
import time
from typing import Any

from mpiscope._errors import Error
from mpiscope._log import log, survive
from mpiscope.mpit import _library
from mpiscope.protocol import commands, notes
from mpiscope.rank.cell_gate import CellGate
from mpiscope.rank.core import Probe
from mpiscope.rank.threads import ThreadSampler
from mpiscope.rank.tool_stack import ToolStack

_TICK_S = 0.5
_STOP_WAIT_S = 3.0


class Agent:
    """Its public methods are for the program's threads. The rest runs on its own."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.stack = ToolStack(probe)
        self.cells = CellGate(probe)
        self._sampler: ThreadSampler | None = None
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="mpiscope agent", daemon=True)

    def start(self) -> None:
        self.probe.core.mpiscope_take_commands(True)
        with self.probe.internal_calls():
            self._thread.start()
        self.probe.note(notes.AgentNote())

    def stop(self) -> None:
        self._stopping = True
        # Python's tools and their variables are about to go.
        self.probe.waiting.mpiscope_end_monitoring()
        self.probe.core.mpiscope_take_commands(False)
        if self._thread is not threading.current_thread():
            self._thread.join(_STOP_WAIT_S)

    def on_mpi_up(self) -> None:
        if not self._stopping:
            self._sample_threads()
            _library.load(self.probe.libmpi).use_registry(self.probe.core_path)

    def _serve(self) -> None:
        # Signals must go on reaching the threads that they reach in an unwatched program.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        tick_due_s = 0.0
        while True:
            line = self.probe.wait_for_command(tick_due_s - time.monotonic())
            if self._stopping:
                return
            if line:
                self._answer(json.loads(line))
            elif line is not None:
                self.cells.ask_for_turn()
            if time.monotonic() >= tick_due_s:
                if self._sampler:
                    self._sample_threads()
                self.probe.core.mpiscope_update_timers()
                tick_due_s = time.monotonic() + _TICK_S

    def _sample_threads(self) -> None:
        # A diagnosis does without a sample, and says so.
        with survive("sampling the threads", Exception):
            self._sampler = self._sampler or ThreadSampler(self.probe)
            self._sampler.tick(time.monotonic(), idle=self.cells.is_idle)

    def _answer(self, message: dict[str, Any]) -> None:
        request = message["id"]
        try:
            self.probe.reply(
                request, self._carry_out(commands.decode(message["name"], message["args"]))
            )
        except Error as error:
            self.probe.reply(request, error=str(error))
        except Exception as error:
            log.warning("%s has failed", message, exc_info=True)
            self.probe.reply(request, error=f"{type(error).__name__}: {error}")

    def _carry_out(self, command: commands.Command[Any]) -> object:
        if isinstance(command, commands.StackCommand):
            return self.stack.handle(command)
        assert isinstance(command, commands.HoldEngine)
        is_held = self.cells.hold(command.write_id, command.seconds, time.monotonic())
        return self.probe.progress() if is_held and command.seconds else None
