"""`mpiscope lab`."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from mpiscope._errors import Error
from mpiscope.cli.terminal import say

_PACKAGE = Path(__file__).parents[1]
# In an installed package, and in a checkout.
_HOMES = (_PACKAGE / "lessons", _PACKAGE.parent / "notebooks")
_DEFAULT_FOLDER = "mpiscope-lessons"
# JupyterLab would otherwise ask the internet for news, updates and extensions.
_OFFLINE = {
    "LabApp.news_url": "None",
    "LabApp.extension_manager": "readonly",
    "LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
}


def lab(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[DIR] [JUPYTERLAB OPTIONS]...",
            help=f"The folder, by default {_DEFAULT_FOLDER}, then options such as --port=8000.",
        ),
    ] = None,
    copy_only: Annotated[
        bool, typer.Option("--copy-only", help="Copy the lessons, and start nothing.")
    ] = False,
) -> None:
    """Copy the lessons to a folder, and open JupyterLab there."""
    options = list(words or ())
    named = bool(options) and not options[0].startswith("-")
    folder = Path(options.pop(0) if named else _DEFAULT_FOLDER).absolute()
    if copy_only and options:
        raise Error(f"--copy-only starts no JupyterLab, so leave out {' '.join(options)}.")
    if not copy_only and importlib.util.find_spec("jupyterlab") is None:
        raise Error(
            "JupyterLab is not installed. Install mpiscope with its extra, as mpiscope[lab], or "
            "use --copy-only and open the lessons in a Jupyter of your own."
        )
    _copy_lessons(folder)
    if not copy_only:
        os.chdir(folder)
        os.execv(sys.executable, _jupyterlab_command(options))


def _lessons() -> list[Path]:
    for home in _HOMES:
        if notebooks := sorted(home.glob("*.ipynb")):
            return notebooks
    raise Error(f"This installation has no lessons in {_HOMES[0]}. Install mpiscope again.")


def _copy_lessons(folder: Path) -> None:
    """Add the files that the folder lacks. One that is there is never written to."""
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
    say(f"The lessons are in {folder}.")
    if edited:
        say(f"Kept your own {', '.join(edited)}. Delete or rename a file to get a fresh copy.")


def _jupyterlab_command(options: list[str]) -> list[str]:
    defaults = _OFFLINE | ({"ServerApp.allow_root": "True"} if os.geteuid() == 0 else {})
    # Jupyter refuses a setting that is given twice.
    given = {option.removeprefix("--").partition("=")[0] for option in options}
    ours = [f"--{name}={value}" for name, value in defaults.items() if name not in given]
    # With -P, a reader's own file in the folder cannot stand in for one of JupyterLab's modules.
    return [sys.executable, "-P", "-m", "jupyterlab", *ours, *options]
