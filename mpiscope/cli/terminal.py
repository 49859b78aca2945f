"""What the commands share: their own lines of output, and ending on a signal."""

import contextlib
import signal
import sys


def say(message: str) -> None:
    """Standard output belongs to the watched program."""
    with contextlib.suppress(OSError):
        print(f"mpiscope: {message}", file=sys.stderr, flush=True)


def interrupt_on_termination() -> None:
    """Have SIGTERM and SIGHUP clear up as Ctrl-C does, unless they are ignored as under nohup."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
