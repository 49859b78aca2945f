"""The directory of a recording: claiming it for one run, and removing that run's files."""

import fcntl
import itertools
import os
import re
import tempfile
import time
from collections.abc import Callable, Container
from pathlib import Path

from mpiscope._errors import Error
from mpiscope._log import survive

MANIFEST = "manifest.json"
# Making this file claims the directory. It stays, and is locked, until the recording is closed.
LOCK = "writer.lock"
# Space held back, so that a full disk still has room for the count of what was lost.
RESERVE = "reserve"
# The ticket, while ranks that we did not launch may come for it.
RENDEZVOUS = "rendezvous.json"
CHUNK_NAME = r"[a-z_]+-[0-9]{1,30}\.(arrow|parquet)"

# A file's number is its writer's number times this, plus a count, so names cannot collide.
FILES_A_WRITER = 10**12
# The writer that keeps the manifest, the one that counts what was lost if that has died, and the
# first of the relays.
OWNER, AFTER_OWNER, FIRST_RELAY = 0, 1, 2

_NAMES = "|".join([*map(re.escape, (MANIFEST, LOCK, RESERVE, RENDEZVOUS)), CHUNK_NAME])
_OWN_FILE = re.compile(rf"{_NAMES}|\.({_NAMES})\.draft")
# Less would not hold even the count of what was lost.
_LEAST_ROOM_BYTES = 1 << 16


def create(path: Path | None) -> Path:
    """Claims a new or empty directory, which only this user can read; a fresh one here for None.

    Of the runs that ask for one directory, at the same time or not, only one gets it.
    """
    try:
        return _create_fresh() if path is None else _create_named(path.expanduser().absolute())
    except OSError as error:
        raise Error(
            f"Cannot record to {path or Path.cwd()}: {error.strerror}. "
            "Give an output directory that you can write to, on a disk with room."
        ) from None


def lock(path: Path) -> int:
    """A descriptor that tells readers that the recording is live, while any process has it."""
    descriptor = os.open(path / LOCK, os.O_WRONLY | os.O_CREAT, 0o600)
    with survive("locking the recording, so readers go by the manifest's age", OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor


def note_viewer(path: Path) -> None:
    """Tells the writer of a live recording that somebody waits for its next commit."""
    with survive("touching the recording's lock", OSError):
        os.utime(path / LOCK, follow_symlinks=False)


def viewer_stamp(path: Path) -> int | None:
    """A value that differs after each `note_viewer`."""
    with survive("looking at the recording's lock", OSError):
        return os.lstat(path / LOCK).st_mtime_ns
    return None


def chunk_name(table: str, writer: int, count: int, suffix: str) -> str:
    return f"{table}-{writer * FILES_A_WRITER + count:08}.{suffix}"


def trial_name(writer: int) -> str:
    """The empty file by which a relay shows that it shares the hub's file system."""
    return f".{chunk_name('records', writer, 0, 'parquet')}.draft"


def writer_of(name: str) -> int:
    """Who has written this file of a recording."""
    number = re.search(r"-([0-9]+)\.", name)
    return OWNER if number is None else int(number[1]) // FILES_A_WRITER


def remove_files(
    path: Path, keep: Container[str] = (), only: Callable[[str], bool] = lambda _: True
) -> None:
    """Deletes a recording's files, and nothing that a program or another run has put there."""
    with survive(f"listing {path}", OSError):
        for name in os.listdir(path):
            if name not in keep and _OWN_FILE.fullmatch(name) and only(name):
                with survive(f"removing {name}", OSError):
                    (path / name).unlink()


def _create_fresh() -> Path:
    _check_room(Path.cwd())
    stem = time.strftime("mpiscope-%Y%m%d-%H%M%S")
    attempts = itertools.count(2)
    path = Path.cwd() / stem
    while True:
        try:
            path.mkdir(mode=0o700)
            (path / LOCK).touch(0o600, exist_ok=False)
        except FileExistsError:
            path = path.with_name(f"{stem}-{next(attempts)}")
        else:
            return path


def _create_named(path: Path) -> Path:
    if not path.exists():
        _check_room(next(each for each in path.parents if each.exists()))
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.is_dir():
        raise Error(f"{path} is a file. Give a new or empty directory as the output.")
    _refuse_unless_empty(path, set(os.listdir(path)))
    try:
        (path / LOCK).touch(0o600, exist_ok=False)
    except FileExistsError:
        raise _in_use(path) from None
    try:
        # Another run may have come and gone since the first look.
        _refuse_unless_empty(path, set(os.listdir(path)) - {LOCK})
        _check_room(path)
        path.chmod(0o700)
    except BaseException:
        (path / LOCK).unlink()
        raise
    return path


def _refuse_unless_empty(path: Path, names: set[str]) -> None:
    if LOCK in names:
        raise _in_use(path)
    if names:
        found = "already holds a recording" if MANIFEST in names else "is not empty"
        raise Error(f"{path} {found}. Choose another output directory, or remove this one.")


def _in_use(path: Path) -> Error:
    return Error(
        f"{path} already holds a recording, which another run is writing or has never closed. "
        "Choose another output directory."
    )


def _check_room(folder: Path) -> None:
    """Raises OSError if little fits. It writes, because free space says nothing of a quota."""
    with tempfile.TemporaryFile(dir=folder) as trial:
        trial.write(bytes(_LEAST_ROOM_BYTES))
