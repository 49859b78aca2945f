"""Making the directory that a new recording goes into."""

import itertools
import tempfile
import time
from pathlib import Path

from mpiscope._errors import Error

MANIFEST = "manifest.json"
# Less would not hold even the count of what was lost.
_LEAST_ROOM_BYTES = 1 << 16


def create(path: Path | None) -> Path:
    """Returns an empty directory that only this user can read; a fresh one here for None."""
    try:
        return _create_fresh() if path is None else _create_named(path.expanduser().absolute())
    except OSError as error:
        raise Error(
            f"Cannot record to {path or Path.cwd()}: {error.strerror}. "
            "Give an output directory that you can write to, on a disk with room."
        ) from None


def _create_fresh() -> Path:
    _check_room(Path.cwd())
    stem = time.strftime("mpiscope-%Y%m%d-%H%M%S")
    attempts = itertools.count(2)
    path = Path.cwd() / stem
    while True:
        try:
            path.mkdir(mode=0o700)
        except FileExistsError:
            path = path.with_name(f"{stem}-{next(attempts)}")
        else:
            return path


def _create_named(path: Path) -> Path:
    if path.is_dir():
        if any(path.iterdir()):
            found = "already holds a recording" if (path / MANIFEST).exists() else "is not empty"
            raise Error(f"{path} {found}. Choose another output directory, or remove this one.")
    elif path.exists():
        raise Error(f"{path} is a file. Give a new or empty directory as the output.")
    _check_room(next(each for each in (path, *path.parents) if each.exists()))
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.chmod(0o700)
    return path


def _check_room(folder: Path) -> None:
    """Raises OSError if little fits. It writes, because free space says nothing of a quota."""
    with tempfile.TemporaryFile(dir=folder) as trial:
        trial.write(bytes(_LEAST_ROOM_BYTES))
