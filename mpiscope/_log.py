"""The log of errors that mpiscope survives. Ranks use it, so it needs only the standard library.

Each user has one file on each host. It holds warnings, and more if MPISCOPE_LOG says "info" or
"debug". Nothing goes to the program's own loggers or to its output, unless by `say`.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

# A file that has grown past this replaces the one older file that is kept.
_MOST_BYTES = 4 << 20
_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO}


def path() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "mpiscope", f"{os.uname().nodename}.log")


def hint() -> str:
    """A sentence for the end of an error message whose cause may be in the log."""
    return f"The log {path()} may say more, above all with MPISCOPE_LOG=debug."


class _AppendHandler(logging.Handler):
    """Opens the file for each record: processes share it, and a rank may close any descriptor."""

    def emit(self, record: logging.LogRecord) -> None:
        file = path()
        # There is nowhere to report that the log cannot be written.
        with contextlib.suppress(OSError):
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with file.open("a", encoding="utf-8", errors="backslashreplace") as stream:
                stream.write(self.format(record) + "\n")
                if stream.tell() > _MOST_BYTES:
                    file.replace(f"{file}.1")


_handler = _AppendHandler()
_handler.setFormatter(
    logging.Formatter("%(asctime)s %(process)d %(levelname)s %(module)s:%(lineno)d %(message)s")
)
# Not from getLogger, whose registry is the watched program's to configure.
log = logging.Logger("mpiscope", _LEVELS.get(os.environ.get("MPISCOPE_LOG", ""), logging.WARNING))
log.addHandler(_handler)


@contextlib.contextmanager
def survive(doing: str, *errors: type[Exception], level: int = logging.DEBUG) -> Iterator[None]:
    """Logs one of `errors` from the block and goes on. `doing` completes "Failed while ...".

    The default level suits what is expected, such as a process that has ended meanwhile.
    """
    try:
        yield
    except errors:
        # Past this generator and contextlib lies the caller's line.
        log.log(level, "Failed while %s", doing, exc_info=True, stacklevel=3)


def say(message: str) -> None:
    """Tells the user on standard error, since standard output belongs to the watched program."""
    with survive("printing a message", OSError):
        print(f"mpiscope: {message}", file=sys.stderr, flush=True)
