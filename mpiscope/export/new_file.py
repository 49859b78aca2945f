"""Writing a result to a new file or directory, which is either complete or absent.

Only the user may read it, as with the recording that it is made from.
"""

import contextlib
import functools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mpiscope._errors import Error

_FILE_MODE, _DIRECTORY_MODE = 0o600, 0o700


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Creates `path`, and removes it again unless the block runs to its end."""
    private = functools.partial(os.open, mode=_FILE_MODE)
    with _writing(path) as on_failure, open(path, "xb", opener=private) as file:
        on_failure.callback(path.unlink, missing_ok=True)
        yield file


@contextlib.contextmanager
def new_directory(path: Path) -> Iterator[None]:
    """The same for a directory, which the block fills."""
    with _writing(path) as on_failure:
        path.mkdir(_DIRECTORY_MODE)
        on_failure.callback(shutil.rmtree, path, ignore_errors=True)
        yield
        for inside in path.rglob("*"):
            inside.chmod(_DIRECTORY_MODE if inside.is_dir() else _FILE_MODE)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[contextlib.ExitStack]:
    """Gives a stack of what to undo if the block fails."""
    try:
        with contextlib.ExitStack() as on_failure:
            yield on_failure
            on_failure.pop_all()
    except FileExistsError:
        raise Error(f"{path} already exists. Remove it, or give another name.") from None
    except OSError as error:
        cause = error.strerror or error
        raise Error(f"Cannot write {path}: {cause}. Give another place.") from None
