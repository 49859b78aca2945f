"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Recording = Annotated[
    Path, typer.Argument(metavar="DIR", help="A recording, finished or still growing.")
]
Output = Annotated[
    Path | None,
    typer.Option(
        "-o",
        "--output",
        metavar="DIR",
        help="The recording's directory, new or empty. By default a new one here.",
    ),
]
Mpi = Annotated[
    Path | None,
    typer.Option("--mpi", metavar="PREFIX", help="The MPI to use, library and launcher together."),
]
