"""Writing a result to a new file, which is either complete or absent."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mpiscope._errors import Error


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Creates `path`, and removes it again unless the block runs to its end."""
    # Only the user may read the file, as with the recording that it is made from.
    private = functools.partial(os.open, mode=0o600)
    try:
        with contextlib.ExitStack() as on_failure:
            with open(path, "xb", opener=private) as file:
                on_failure.callback(path.unlink, missing_ok=True)
                yield file
            on_failure.pop_all()
    except FileExistsError:
        raise Error(f"{path} already exists. Remove it, or give another name.") from None
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}. Give another place.") from None
