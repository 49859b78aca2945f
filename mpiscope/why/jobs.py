"""Finds the MPI jobs on this node, from the variables that launchers give to their ranks."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from mpiscope._errors import Error
from mpiscope._log import survive
from mpiscope._wording import listing
from mpiscope.collect.naming.libraries import is_installed, library_of
from mpiscope.launch.mpi.rank_variables import RANK_VARIABLES, SLURM, SLURM_SIZE
from mpiscope.why.refusal import why_refused

_BY_RANK_VARIABLE = {each.rank: each for each in RANK_VARIABLES}
# A rank's wrappers and children have the same values as it has, and its launcher has others.
_MARKS = {
    *(name for each in RANK_VARIABLES for name in (each.rank, *each.launch)),
    *(each.size for each in RANK_VARIABLES if each.size and each is not SLURM),
    "PMI_FD",
}
_MPI_LIBRARY = re.compile(rb"/libmpi(?:ch)?(?:_\w+)?(?:-\w+)?\.so")


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    command: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    executable: str = ""
    has_mpi: bool = False
    is_own: bool = True
    # Of an srun: the addresses and ports at which its ranks may reach it.
    addresses: frozenset[tuple[str, str]] = frozenset()

    @property
    def marks(self) -> dict[str, str]:
        """Empty unless a launcher has started this process or an ancestor."""
        if not any(self.environment.get(name, "").isdecimal() for name in _BY_RANK_VARIABLE):
            return {}
        return {name: self.environment[name] for name in _MARKS if name in self.environment}


@dataclass(frozen=True)
class Job:
    """The part of a job that is on this node. `name` is the same on every node."""

    name: str
    size: int | None
    ranks: Mapping[int, Process]

    @property
    def has_mpi(self) -> bool:
        return any(process.has_mpi for process in self.ranks.values())

    @property
    def pid(self) -> int:
        """That of its first rank. Unlike a daemon's, it leads to no other job."""
        return self.ranks[min(self.ranks)].pid

    @property
    def command(self) -> str:
        return " ".join(self.ranks[min(self.ranks)].command)


Processes = Mapping[int, Process]


def read_processes() -> dict[int, Process]:
    """All on this node, by id. What may not be read of one is left empty."""
    found = {}
    for each in psutil.process_iter(["ppid", "cmdline", "environ", "exe", "uids", "status"]):
        info, maps = each.info, b""
        if info["status"] != psutil.STATUS_ZOMBIE:
            with survive("reading a process's memory map", OSError):
                maps = Path(f"/proc/{each.pid}/maps").read_bytes() if info["environ"] else b""
            found[each.pid] = Process(
                each.pid,
                info["ppid"],
                info["cmdline"] or (),
                info["environ"] or {},
                info["exe"] or "",
                has_mpi=_MPI_LIBRARY.search(maps) is not None,
                is_own=info["uids"] is not None and info["uids"].real == os.getuid(),
                addresses=_addresses(each)
                if (info["exe"] or "").endswith("/srun")
                else frozenset(),
            )
    return found


def _addresses(process: psutil.Process) -> frozenset[tuple[str, str]]:
    with survive("reading a process's ports", psutil.Error):
        hosts = [each.address for found in psutil.net_if_addrs().values() for each in found]
        ports = [each.laddr[1] for each in process.net_connections() if each.status == "LISTEN"]
        return frozenset((host, str(port)) for host in hosts for port in ports)
    return frozenset()


def own_jobs(processes: Processes) -> list[Job]:
    """The user's jobs that have loaded an MPI."""
    jobs = _jobs(processes)
    return [job for job in jobs if job.has_mpi and all(p.is_own for p in job.ranks.values())]


def job_of(pid: int, processes: Processes) -> Job:
    """The job of a rank, of what has started ranks, or of what a rank has started."""
    hint = "`mpiscope why` with no PID lists your jobs."
    if (process := processes.get(pid)) is None:
        raise Error(f"There is no process {pid} on this node. {hint}")
    jobs = _jobs(processes)
    by_pid = {rank.pid: job for job in jobs for rank in job.ranks.values()}
    if process.has_mpi and pid in by_pid:
        return by_pid[pid]
    below = [job for job in jobs if any(_is_under(r, pid, processes) for r in job.ranks.values())]
    below = [job for job in below if job.has_mpi] or below
    if len(below) > 1:
        ranks = listing([str(job.pid) for job in below], "or")
        raise Error(f"Process {pid} has started several jobs. Give a rank of one: {ranks}.")
    if below:
        return below[0]
    for ancestor in _ancestry(process, processes):
        if ancestor.has_mpi and ancestor.pid in by_pid:
            return by_pid[ancestor.pid]
    if process.has_mpi and not process.marks:
        return Job(f"{os.uname().nodename}:{pid}", None, {0: process})
    if process.command and not process.executable:
        raise Error(f"Process {pid} may not be read. {why_refused(pid)}")
    raise Error(f"Process {pid} is no MPI rank, and has started none on this node. {hint}")


def _ancestry(process: Process | None, processes: Processes) -> Iterator[Process]:
    """The process, its parent, and so on."""
    seen = set()
    while process is not None and process.pid not in seen:
        yield process
        seen.add(process.pid)
        process = processes.get(process.parent)


def _is_under(process: Process, pid: int, processes: Processes) -> bool:
    """The ranks of srun descend from Slurm's daemon, but know the address of their srun."""
    srun = tuple(process.environment.get(f"SLURM_SRUN_COMM_{part}") for part in ("HOST", "PORT"))
    is_ancestor = any(each.pid == pid for each in _ancestry(process, processes))
    return is_ancestor or srun in processes[pid].addresses


def _jobs(processes: Processes) -> list[Job]:
    # By the process that a launcher started: that one and those that it has started.
    families: dict[int, list[Process]] = defaultdict(list)
    for process in processes.values():
        if marks := process.marks:
            first = process
            for ancestor in _ancestry(process, processes):
                if ancestor.marks != marks:
                    break
                first = ancestor
            families[first.pid].append(process)
    launched = defaultdict(list)
    for pid in families:
        first = processes[pid]
        apart = [first.environment.get(name) for name in ("PMIX_NAMESPACE", "PMI_SPAWNED")]
        launched[_launcher(first, processes), *apart].append(first)
    jobs = []
    for (launcher, *_), firsts in launched.items():
        parent = processes.get(firsts[0].parent, Process(0, 0))
        variable = _rank_variable(firsts, parent)
        ranks = {
            int(first.environment[variable]): _program(families[first.pid], processes)
            for first in firsts
            if first.environment.get(variable, "").isdecimal()
        }
        environment = firsts[0].environment
        name = _job_name(variable, environment, parent) or f"{os.uname().nodename}:{launcher}"
        jobs.append(Job(name, _size(variable, environment, parent), ranks))
    return sorted(jobs, key=lambda job: job.pid)


def _launcher(first: Process, processes: Processes) -> int:
    """MPICH's mpiexec starts its ranks through proxies."""
    parent = processes.get(first.parent, Process(first.parent, 0))
    above = processes.get(parent.parent, Process(0, 0))
    is_mpiexec = os.path.basename(above.executable).startswith(("mpiexec", "mpirun"))
    return above.pid if is_mpiexec and "hydra_pmi_proxy" in parent.executable else parent.pid


def _rank_variable(firsts: Sequence[Process], parent: Process) -> str:
    """The first that this launcher has set, rather than inherited from an outer one."""
    values = {
        name: {value for each in firsts if (value := each.environment.get(name, "")).isdecimal()}
        for name in _BY_RANK_VARIABLE
    }
    present = [name for name in values if values[name]]
    return min(present, key=lambda name: values[name] == {parent.environment.get(name)})


def _size(variable: str, environment: Mapping[str, str], parent: Process) -> int | None:
    name = _BY_RANK_VARIABLE[variable].size or SLURM_SIZE
    # Where Slurm has started a launcher's daemons, its step counts those.
    is_inherited = name == SLURM_SIZE and name in parent.environment
    size = environment.get(name, "")
    return int(size) if size.isdecimal() and not is_inherited else None


def _job_name(variable: str, environment: Mapping[str, str], parent: Process) -> str:
    # All of a job's proxies report to one port of MPICH's mpiexec.
    if port := re.search(r"--control-port (\S+)", " ".join(parent.command)):
        return port[1] + ("+spawned" if "PMI_SPAWNED" in environment else "")
    names = _BY_RANK_VARIABLE[variable].launch
    return ".".join(environment[name] for name in names if name in environment)


def _program(family: Sequence[Process], processes: Processes) -> Process:
    """The rank itself, among its wrappers and its children."""
    ordered = sorted(family, key=lambda each: len(list(_ancestry(each, processes))))
    with_mpi = [each for each in ordered if each.has_mpi]
    # A rank may hang before it loads MPI, or have it linked in.
    likely = [
        each
        for each in ordered
        if library_of(each.executable) == "python" or not is_installed(each.executable)
    ]
    return (with_mpi or likely or ordered[-1:])[0]
