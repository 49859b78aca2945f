"""Python tools that a launch lists as files."""

import contextlib
import os
import runpy
import sys
from collections.abc import Iterator

from mpiscope._errors import Error
from mpiscope.rank.core import describe_error
from mpiscope.rank.tool import Tool


def load(path: str) -> Tool:
    """An instance of the one tool that the file defines."""
    defined = runpy.run_path(path, run_name=path).values()
    classes = [
        each
        for each in defined
        if isinstance(each, type) and issubclass(each, Tool) and each.__module__ == path
    ]
    if len(classes) != 1:
        raise Error(f"it must define one subclass of mpiscope.Tool, not {len(classes)}.")
    return classes[0]()


@contextlib.contextmanager
def exiting_if_refused(path: str) -> Iterator[None]:
    """An exception in the block ends the process: none can leave the program's first MPI call."""
    try:
        yield
    except Exception as error:
        why = error if isinstance(error, Error) else describe_error(error).message
        print(f"mpiscope: the tool {path} is refused: {why}", file=sys.stderr, flush=True)
        os._exit(2)
