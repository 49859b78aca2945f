"""Reports a job's hangs and faults from a process of its own.

Polars aborts a process that is short of memory, and the owner's end would be the job's.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from mpiscope import _processes
from mpiscope._log import hint, log, say, survive
from mpiscope.launch.fault_reporter import FaultReporter
from mpiscope.protocol.hang_reports import (
    CertainHang,
    FaultText,
    HangReport,
    HangText,
    decode,
    encode,
)


class HangProcess:
    """Prints each hang, and calls `on_certain` after a certain one, on a thread of its own."""

    def __init__(self, path: Path, on_certain: Callable[[], None], faults: FaultReporter) -> None:
        self._on_certain, self._faults = on_certain, faults
        self._closing = False
        self._thread = threading.Thread(target=self._receive, name="mpiscope hangs", daemon=True)
        with _processes.signals_blocked():
            # In our process group, so that Ctrl-Z stops it together with the job.
            self._process = subprocess.Popen(
                _processes.command_for(__name__, path),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | _processes.FEW_ADDRESSES | _processes.ONE_THREAD,
            )
            self._thread.start()

    def close(self) -> None:
        self._closing = True
        with self._process:
            self._process.kill()
            self._thread.join()

    def _receive(self) -> None:
        assert self._process.stdout is not None
        for line in self._process.stdout:
            # A site's Python may print something as it starts.
            with survive("decoding a hang's report", msgspec.DecodeError):
                match decode(line):
                    case HangText(text):
                        say(text)
                    # Who died first is known only once the job is over.
                    case FaultText() as fault if fault.kind not in ("crash", "out_of_memory"):
                        self._faults.report([fault])
                    case CertainHang() if not self._closing:
                        self._on_certain()
        if not self._closing:
            log.warning("The process that looks for hangs ended with %d", self._process.wait())
            say(f"Hangs are no longer watched for: the process that did so has died. {hint()}")


def main() -> None:
    from mpiscope.launch.hang_reporter import HangReporter

    def send(message: HangReport) -> None:
        sys.stdout.buffer.write(encode(message))
        sys.stdout.buffer.flush()

    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP})
    reporter = HangReporter(
        lambda text: send(HangText(text)),
        on_certain=lambda: send(CertainHang()),
        faults=FaultReporter(send),
    )
    reporter.start(Path(sys.argv[1]))
    # This returns only if the owner has died.
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main()
