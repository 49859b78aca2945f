"""Copying the lessons to a user's folder, and starting JupyterLab on them."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from mpiscope._errors import Error

_PACKAGE = Path(__file__).parents[1]
# In an installed package, and in a checkout.
_FOLDERS = (_PACKAGE / "lessons", _PACKAGE.parent / "notebooks")
# JupyterLab would otherwise ask the internet for news, updates and extensions.
_OFFLINE = {
    "LabApp.news_url": "None",
    "LabApp.extension_manager": "readonly",
    "LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
}


def _lessons() -> list[Path]:
    for folder in _FOLDERS:
        if notebooks := sorted(folder.glob("*.ipynb")):
            return notebooks
    raise Error(f"This installation has no lessons in {_FOLDERS[0]}. Install mpiscope again.")


def copy_lessons(folder: Path) -> list[str]:
    """Adds the lessons that the folder lacks, and names those that the user has edited there."""
    lessons, edited = _lessons(), []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for lesson in lessons:
            copy = folder / lesson.name
            if not os.path.lexists(copy):
                # A copy that was cut short would pass for an edited one ever after.
                partial = folder / f".{lesson.name}.{os.getpid()}"
                try:
                    partial.write_bytes(lesson.read_bytes())
                    partial.rename(copy)
                finally:
                    partial.unlink(missing_ok=True)
            elif not (copy.is_file() and copy.read_bytes() == lesson.read_bytes()):
                edited.append(lesson.name)
    except OSError as error:
        raise Error(
            f"The lessons cannot be copied to {folder}: {error.strerror}. Name a folder that you "
            "can write to, as in `mpiscope lab ~/lessons`."
        ) from None
    return edited


def exec_jupyterlab(folder: Path, options: list[str]) -> NoReturn:
    """Replaces this process with JupyterLab."""
    defaults = _OFFLINE | ({"ServerApp.allow_root": "True"} if os.geteuid() == 0 else {})
    # Jupyter refuses a setting that is given twice.
    given = {option.removeprefix("--").partition("=")[0] for option in options}
    ours = [f"--{name}={value}" for name, value in defaults.items() if name not in given]
    os.chdir(folder)
    # With -P, a reader's own file in the folder cannot stand in for one of JupyterLab's modules.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "jupyterlab", *ours, *options])
