"""The command and the environment that start ranks on a given MPI."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mpiscope._errors import Error
from mpiscope._log import survive
from mpiscope.launch.mpi.library import Mpi, check_launcher, find_mpi, find_mpiexec, is_mpiexec
from mpiscope.launch.mpi.variables import cvar_environment

# Where an mpiexec finds hosts unasked: in a batch system's allocation, or in a default host file.
_HOST_LISTS = (
    "SLURM_JOB_ID",
    "PBS_NODEFILE",
    "LSB_JOBID",
    "PE_HOSTFILE",
    "COBALT_NODEFILE",
    "LOADL_HOSTFILE",
    "HYDRA_HOST_FILE",
    "I_MPI_HYDRA_HOST_FILE",
    "OMPI_MCA_orte_default_hostfile",
    "PRTE_MCA_prte_default_hostfile",
)
_HOST_OPTION = re.compile(r"^--?(H|f|rf|app|dvm)(=|$)|host|machine|rankfile|configfile")


@dataclass(frozen=True)
class Launcher:
    """How to start ranks. `command` lacks their number; `environment` adds to this process's."""

    mpi: Mpi
    command: tuple[str, ...]
    environment: Mapping[str, str]
    size: int | None
    # Options that each further program of the launch, after a colon, needs too.
    repeated: tuple[str, ...] = ()
    # Whether the words from the program on may name hosts.
    has_later_hosts: bool = False
    # How many processes are started for a tool, beyond `size`.
    reserved: int = 0

    def command_for(self, program: Sequence[str]) -> list[str]:
        count = [] if self.size is None else ["-n", str(self.size + self.reserved)]
        words = (each for word in program for each in (word, *self.repeated * (word == ":")))
        return [*self.command, *count, *words]

    @property
    def spans_nodes(self) -> bool:
        """False only where the ranks are known to stay on this node."""
        if not is_mpiexec(self.command[0]) or any(os.environ.get(name) for name in _HOST_LISTS):
            return True
        return self.has_later_hosts or any(map(names_hosts, self.command[1:]))


def names_hosts(word: str) -> bool:
    """Whether this word of an mpiexec's command line may tell it of other nodes."""
    return _HOST_OPTION.search(word) is not None


def find_launcher(
    size: int | None,
    mpi: str | os.PathLike[str] | None = None,
    launcher: str | Sequence[str] | None = None,
    cvars: Mapping[str, object] | None = None,
    tools: Sequence[object] = (),
    program: str | None = None,
    reserve: int = 0,
) -> Launcher:
    """How to start `size` ranks or, with None, as many as `launcher` itself says."""
    if size is not None and (isinstance(size, bool) or not isinstance(size, int) or size < 1):
        raise Error(f"The number of ranks must be a whole number, at least 1, not {size!r}.")
    check_reserve(reserve, size, tools)
    found = find_mpi(mpi, program)
    command = (str(find_mpiexec(found)),) if launcher is None else _user_command(launcher, found)
    defaults = open_mpi_permissions(found, size and size + reserve)
    environment = {**found.environment, **defaults, **cvar_environment(found, cvars or {}, tools)}
    if reserve:
        # The probe's reserve/start.c reads this.
        environment["MPISCOPE_RESERVE"] = f"{size}+{reserve}"
    return Launcher(found, command, environment, size, reserved=reserve)


def check_reserve(reserve: int, size: int | None, tools: Sequence[object]) -> None:
    """Raises unless so many ranks can be reserved beside `size`, and that suits the tools."""
    if isinstance(reserve, bool) or not isinstance(reserve, int) or reserve < 0:
        raise Error(f"The number of reserved ranks must be a whole number from 0, not {reserve!r}.")
    if reserve and size is None:
        raise Error(
            "--reserve adds processes to the launch, so mpiscope must choose their number. Give "
            "-n and only the program, as in `mpiscope run -n 4 --reserve 1 -- ./app`, outside any "
            "launcher. A launcher of your own goes in --launcher, without a number."
        )
    if not reserve and any(str(tool).partition(":")[0] == "logger" for tool in tools):
        raise Error("The tool logger needs a reserved rank. Give --reserve 1, or reserve=1.")


def _user_command(launcher: str | Sequence[str], mpi: Mpi) -> tuple[str, ...]:
    try:
        words = shlex.split(launcher) if isinstance(launcher, str) else list(map(str, launcher))
    except (TypeError, ValueError) as error:
        raise Error(f"The launcher {launcher!r} is not a command: {error}.") from None
    if not words:
        raise Error("The launcher is empty. Give a command such as srun, or leave it out.")
    program = shutil.which(words[0])
    if program is None:
        raise Error(f"The launcher {words[0]!r} was not found. Put it on PATH, or give its path.")
    check_launcher(Path(program), mpi)
    return (os.path.abspath(program), *words[1:])


def open_mpi_permissions(mpi: Mpi, size: int | None) -> dict[str, str]:
    """Open MPI refuses root, and more ranks than cores, unless told otherwise."""
    if mpi.vendor != "Open MPI":
        return {}
    settings: dict[str, str] = {}
    if os.geteuid() == 0:
        settings |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    # Only where needed, because the permission also changes how ranks are bound.
    if size is not None and size > _cores():
        if mpi.version[0] >= 5:
            settings["PRTE_MCA_rmaps_default_mapping_policy"] = ":oversubscribe"
        else:
            settings["OMPI_MCA_rmaps_base_oversubscribe"] = "1"
    return {name: value for name, value in settings.items() if name not in os.environ}


def _cores() -> int:
    """The cores that this process may use. Open MPI does not count hardware threads."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    with survive("counting cores", OSError):
        return len({Path(siblings.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)})
    return 1
