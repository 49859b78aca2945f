"""A directory that holds the recordings of a job script, one for each launch."""

import itertools
import os
import re
from pathlib import Path

from mpiscope._errors import Error
from mpiscope._log import survive
from mpiscope.recording.directory import MANIFEST


def recordings_in(path: Path) -> list[Path]:
    """The steps in their order. Empty if `path` is a recording itself, or no directory."""
    found = [path / name for name in _names(path)]
    has_steps = not os.path.exists(path / MANIFEST)
    return [each for each in found if has_steps and os.path.exists(each / MANIFEST)]


def create_next(path: Path) -> Path:
    """Makes the directory of one more step. Launches may begin at the same time."""
    for number in itertools.count(max(map(_number, _names(path)), default=0) + 1):
        step = path / f"step-{number}"
        try:
            step.mkdir(0o700)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise Error(f"Cannot record to {step}: {error.strerror}.") from None
    return step


def _number(name: str) -> int:
    return int(name.removeprefix("step-"))


def _names(path: Path) -> list[str]:
    with survive(f"listing {path}", OSError):
        return sorted(filter(re.compile(r"step-[0-9]+").fullmatch, os.listdir(path)), key=_number)
    return []
