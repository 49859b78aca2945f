"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Recording = Annotated[
    Path, typer.Argument(metavar="DIR", help="A recording, finished or still growing.")
]
Mpi = Annotated[
    Path | None,
    typer.Option("--mpi", metavar="PREFIX", help="The MPI to use, library and launcher together."),
]
