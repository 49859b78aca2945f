"""`mpiscope lab`."""

import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from mpiscope._errors import Error
from mpiscope._log import say
from mpiscope.launch.lessons import copy_lessons, exec_jupyterlab

_DEFAULT_FOLDER = "mpiscope-lessons"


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
    edited = copy_lessons(folder)
    say(f"The lessons are in {folder}.")
    if edited:
        say(f"Kept your own {', '.join(edited)}. Delete or rename a file to get a fresh copy.")
    if not copy_only:
        exec_jupyterlab(folder, options)
