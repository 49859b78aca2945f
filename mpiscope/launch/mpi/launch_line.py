"""A launch line of the user's, such as `mpiexec -n 4 --bind-to core python app.py`."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mpiscope._errors import Error
from mpiscope.launch.mpi import library
from mpiscope.launch.mpi.launcher import Launcher, names_hosts, open_mpi_permissions
from mpiscope.launch.mpi.variables import cvar_environment

# Each may have a suffix after a dot, as in mpiexec.hydra.
LAUNCHERS = ("mpiexec", "mpirun", "orterun", "prterun", "srun")


def is_launcher(program: str) -> bool:
    return Path(program).name.partition(".")[0] in LAUNCHERS


def check_program(command: Sequence[str], size: int | None) -> None:
    """Raises if `command`, which mpiscope is to launch itself, is plainly no rank's program."""
    if size is not None and size > 1 and is_launcher(command[0]):
        raise Error(
            f"The command is a launch line already, so -n {size} would start that many jobs. "
            "Leave out mpiscope's -n, or give only the program."
        )
    if (
        command[0].endswith(".py")
        and os.path.isfile(command[0])
        and not os.access(command[0], os.X_OK)
    ):
        raise Error(f"{command[0]} is not executable. Write `python {command[0]}` in its place.")


def read_line(
    line: Sequence[str],
    mpi: str | os.PathLike[str] | None,
    cvars: Mapping[str, object],
    tools: Sequence[object],
    needs_library: bool,
) -> tuple[Launcher, Sequence[str]]:
    """The launcher with its options, and the words from the program on.

    The line runs as it stands, so an MPI that does not suit the launcher is a wrong guess of ours,
    and no error, unless we need the library to check the names of its variables.
    """
    if (path := shutil.which(line[0])) is None:
        raise Error(f"The launcher {line[0]!r} was not found. Put it on PATH, or give its path.")
    # Each launcher has hundreds of options, so the program is told by being one.
    programs = [index for index in range(1, len(line)) if shutil.which(line[index])]
    start = next((each for each in programs if library.loads_mpi(line[each])), None)
    try:
        found = library.find_mpi(mpi, None if start is None else line[start])
        library.check_launcher(Path(path), found)
    except Error:
        if needs_library or cvars or mpi is not None:
            raise
        found = library.mpi_of_launcher(Path(path))
    start = start or min(programs, default=len(line))
    environment = open_mpi_permissions(found, None) | cvar_environment(found, cvars, tools)
    environment |= found.environment if mpi is not None else {}
    launcher = Launcher(found, (os.path.abspath(path), *line[1:start]), environment, None)
    return replace(launcher, has_later_hosts=any(map(names_hosts, line[start:]))), line[start:]
