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
Ranks = Annotated[int | None, typer.Option("-n", metavar="N", help="The number of ranks.")]
Launcher = Annotated[
    str | None,
    typer.Option(metavar="COMMAND", help='Your own launcher, such as "srun -n 512".'),
]
Tools = Annotated[
    list[str] | None,
    typer.Option(metavar="T", help="A tool to put below the recorder. Repeatable."),
]
HubAddress = Annotated[
    str | None,
    typer.Option(
        metavar="HOST[:PORT]", help="The address or interface at which other nodes reach this."
    ),
]
