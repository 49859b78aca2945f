"""What a launcher tells each rank in its environment."""

import os
from typing import NamedTuple

import psutil

from mpiscope._log import survive


class RankVariables(NamedTuple):
    """The names of the variables that one kind of launcher sets."""

    rank: str
    # Together, their values name the launch on every node.
    launch: tuple[str, ...]
    # The launch's size, and how much of it is on this node.
    size: str | None = None
    local_size: str | None = None


_SLURM_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID")
SLURM_SIZE = "SLURM_STEP_NUM_TASKS"
SLURM = RankVariables("SLURM_PROCID", _SLURM_STEP, SLURM_SIZE)
# A rank inherits those of any outer launcher, so a batch system's come last. A test holds
# probe/loader/launcher.h to the same names.
RANK_VARIABLES = (
    RankVariables(
        "OMPI_COMM_WORLD_RANK",
        ("PMIX_NAMESPACE",),
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    RankVariables("PMI_RANK", _SLURM_STEP, "PMI_SIZE", "MPI_LOCALNRANKS"),
    RankVariables("PMI_ID", _SLURM_STEP),
    RankVariables("PALS_RANKID", ("PALS_APID",)),
    RankVariables("PMIX_RANK", ("PMIX_NAMESPACE",)),
    SLURM,
)

_RANKS = [each.rank for each in RANK_VARIABLES if each is not SLURM]
_SIZES = {each.size: each.local_size for each in RANK_VARIABLES if each.size and each.local_size}
_NAMES = sorted({name for each in RANK_VARIABLES for name in each.launch})
# Hydra names its launch only in the address at which its proxies reach mpiexec.
_HYDRA_PORTS = ("--control-port", "--upstream-port")
# Those by which an MPI that starts finds its launcher.
_PREFIXES = (
    *("PMI_", "PMIX_", "PALS_", "HYDI_", "MPI_LOCAL", "SLURM_", "OMPI_COMM_WORLD_"),
    *("OMPI_MCA_ess", "OMPI_MCA_orte_", "OMPI_MCA_pmix", "PRTE_LAUNCHED"),
)


class Launch(NamedTuple):
    # The same on all of its ranks, and unlike that of any other launch.
    name: str
    size: int | None
    # False only where the ranks are known to be on one node.
    spans_nodes: bool


def is_slurm_task() -> bool:
    """A batch script and an interactive shell have Slurm's variables too."""
    step = os.environ.get("SLURM_STEP_ID", "")
    is_numbered = step.isdecimal() and int(step) < 2**31
    return is_numbered and SLURM.rank in os.environ and "SLURM_PTY_PORT" not in os.environ


def is_rank() -> bool:
    """Whether a launcher has started this process."""
    is_shell = "SLURM_PTY_PORT" in os.environ and not set(_SIZES.values()) & set(os.environ)
    return not is_shell and (any(name in os.environ for name in _RANKS) or is_slurm_task())


def this_rank() -> int:
    names = (*_RANKS, SLURM.rank) if is_rank() else ()
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


def this_launch() -> Launch:
    """A process that no launcher has started is a launch by itself."""
    if not is_rank():
        return Launch(f"{os.getpid()} {psutil.Process().create_time()}", 1, False)
    # Under Hydra, each node's proxy may be a step of Slurm's.
    name = _hydra_port() or " ".join(os.environ.get(each, "") for each in _NAMES)
    for whole, local in _SIZES.items():
        if whole in os.environ and local in os.environ:
            return Launch(name, int(os.environ[whole]), os.environ[whole] != os.environ[local])
    size = os.environ.get("PMI_SIZE") or os.environ.get(SLURM_SIZE)
    return Launch(name, int(size) if size else None, os.environ.get("SLURM_STEP_NUM_NODES") != "1")


def forget() -> None:
    """After this, a child that starts MPI does so alone, and not in the place of this rank."""
    for name in [name for name in os.environ if name.startswith(_PREFIXES)]:
        del os.environ[name]


def _hydra_port() -> str | None:
    for parent in psutil.Process().parents() if "MPI_LOCALNRANKS" in os.environ else ():
        with survive("reading a parent's command line", psutil.Error):
            words = parent.cmdline()
            if option := next((each for each in _HYDRA_PORTS if each in words[:-1]), None):
                return words[words.index(option) + 1]
    return None
