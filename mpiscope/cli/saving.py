"""Writing a result to a file: never over another, and never half of it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from rich.console import Console
from rich.progress import Progress

from mpiscope._errors import Error


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Create `path`, and remove it again unless the block runs to its end."""
    try:
        with contextlib.ExitStack() as on_failure:
            with open(path, "xb", opener=_private) as file:
                on_failure.callback(path.unlink, missing_ok=True)
                yield file
            on_failure.pop_all()
    except FileExistsError:
        raise Error(f"{path} already exists. Remove it, or give another name.") from None
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}. Give another place.") from None


def _private(path: str, flags: int) -> int:
    """It holds what the recording does, which is the user's alone."""
    return os.open(path, flags, 0o600)


def progress_bar() -> Progress:
    """It shows only on a terminal, and goes when the work is done."""
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)
