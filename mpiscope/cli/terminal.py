"""What the commands share: their own lines of output, and ending on a signal."""

import signal
import sys
from typing import TYPE_CHECKING

from mpiscope._log import survive

if TYPE_CHECKING:
    from rich.progress import Progress


def say(message: str) -> None:
    """Prints to standard error, since standard output belongs to the watched program."""
    with survive("printing a message", OSError):
        print(f"mpiscope: {message}", file=sys.stderr, flush=True)


def progress_bar() -> "Progress":
    """A bar that shows only on a terminal, and goes when the work is done."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


def interrupt_on_termination() -> None:
    """Has SIGTERM and SIGHUP clean up as Ctrl-C does, unless they are ignored as under nohup."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
