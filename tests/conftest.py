"""The `mpi` fixture, which runs real programs on this environment's MPI, and its companions."""

import contextlib
import copy
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest

import mpiscope
from mpiscope.launch.mpi.launcher import find_launcher
from mpiscope.launch.mpi.library import find_mpi, find_mpiexec
from mpiscope.launch.reaper import JobReaper

PROGRAMS = Path(__file__).parent / "programs"

# Behind a launcher that it does not know, the hub would listen on every interface.
os.environ["MPISCOPE_HUB_ADDRESS"] = "127.0.0.1"
# Open MPI's search for a fabric sleeps a second in each MPI_Init. No test has one.
os.environ |= {"OMPI_MCA_btl": "^ofi", "OMPI_MCA_mtl": "^ofi"}


def _missing(reason):
    """CI installs everything, so there a skip would hide a fault."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def _wait_until(condition, timeout_s=60, what=None):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"waited {timeout_s} s in vain for {what or condition}")
        time.sleep(0.05)
    return value


def _processes_beside(pid, namespace):
    inside = os.readlink(f"/proc/{pid}/ns/{namespace}")
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.readlink(f"/proc/{process.pid}/ns/{namespace}") == inside:
                process.words = process.cmdline()
                found.append(process)
    return found


class Run:
    """A watched job. `status` is None while it runs; `stdout` and `stderr` are its text so far."""

    def __init__(self, job, folder, stdin):
        self.job, self.path, self.collector = job, job.path, job.collector
        self._folder = folder
        with open(folder / "stdout", "wb") as out, open(folder / "stderr", "wb") as err:
            self.process = job.launch(stdin=stdin, stdout=out, stderr=err, cwd=folder)

    @property
    def status(self):
        return self.process.poll()

    @property
    def stdout(self):
        return (self._folder / "stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return (self._folder / "stderr").read_text(errors="replace")

    @property
    def recording(self):
        self.collector.wait_until_ready()
        return mpiscope.open(self.path)

    def wait(self, timeout_s=90):
        """Wait for the job to end, and finish its recording."""
        try:
            self.process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            pytest.fail(f"the job still ran after {timeout_s} s\n{self.stdout}\n{self.stderr}")
        finally:
            self.close()
        return self

    def close(self):
        self.job.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class Mpi:
    """A `program` is a file in tests/programs, the path of a script or binary, or a command."""

    # A line for a script that will end without MPI_Finalize.
    UNLINK_SEGMENTS = f"__import__('runpy').run_path({str(PROGRAMS / 'unlink_segments.py')!r})\n"

    def __init__(self, tmp_path_factory):
        found = find_mpi()
        self.abi, self.vendor, self.version = found.abi, found.vendor, found.version
        self.library = found.library
        self.mpiexec = find_mpiexec(found)
        self.started = []
        self._folders = tmp_path_factory

    def compiler(self, name="mpicc"):
        """The path of mpicc or mpicxx, and the options that choose this ABI."""
        path = self.mpiexec.with_name(self.mpiexec.name.replace("mpiexec", name))
        if self.abi != "mpi_abi":
            return [path]
        return [path, "-mpi-abi"] if self.vendor == "Intel MPI" else [f"{path}_abi"]

    def command(self, program, args=()):
        if isinstance(program, list):
            return [*map(str, program), *map(str, args)]
        path = PROGRAMS / program
        python = [sys.executable] if path.suffix == ".py" else []
        return [*python, str(path), *map(str, args)]

    def script(self, source, name="program.py"):
        """Put Python source in a file, and give its path."""
        path = self._folders.mktemp("script") / name
        path.write_text(source)
        return path

    def start(self, program, ranks=2, args=(), env=None, stdin=subprocess.DEVNULL, **settings):
        """Start a watched job in the background. `settings`: tools, cvars, budget, mpi, ..."""
        from mpiscope.launch.job.job import Job

        folder = self._folders.mktemp("job")
        settings.setdefault("output", folder / "run.mpiscope")
        with mock.patch.dict(os.environ, env or {}), contextlib.ExitStack() as on_failure:
            job = on_failure.enter_context(Job(self.command(program, args), ranks, **settings))
            # A short program could end before it is sampled. Tests of `mpiscope run` do not wait.
            job.collector.wait_until_ready()
            run = Run(job, folder, stdin)
            on_failure.pop_all()
        self.started.append(run)
        return run

    def watch(self, program, ranks=2, args=(), env=None, timeout_s=90, **settings):
        """Run a watched job to its end, whatever its exit status."""
        return self.start(program, ranks, args, env, **settings).wait(timeout_s)

    def record(self, program, ranks=2, args=(), env=None, timeout_s=90, **settings):
        """The recording of a watched job, which must succeed."""
        run = self.watch(program, ranks, args, env, timeout_s, **settings)
        assert run.status == 0, f"exit status {run.status}\n{run.stdout}\n{run.stderr}"
        return run.recording

    def run(self, program, ranks=2, args=(), env=None, timeout_s=90, check=True, **settings):
        """Run a job unwatched, and give its CompletedProcess. `settings`: stdin, cvars, ..."""
        stdin, command = settings.pop("stdin", subprocess.DEVNULL), self.command(program, args)
        launcher = find_launcher(ranks, program=command[0], **settings)
        command = launcher.command_for(command)
        with (
            contextlib.closing(JobReaper()) as reaper,
            tempfile.TemporaryFile("w+", errors="replace") as out,
            tempfile.TemporaryFile("w+", errors="replace") as err,
        ):
            process = subprocess.Popen(
                command,
                env={**os.environ, **launcher.environment, **(env or {})},
                cwd=self._folders.mktemp("job"),
                stdin=stdin,
                stdout=out,
                stderr=err,
            )
            reaper.track_process(process.pid)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout_s)
            out.seek(0)
            err.seek(0)
            done = subprocess.CompletedProcess(command, process.returncode, out.read(), err.read())
        output = f"{done.stdout}\n{done.stderr}"
        assert done.returncode is not None, f"the job still ran after {timeout_s} s\n{output}"
        assert done.returncode == 0 or not check, f"exit status {done.returncode}\n{output}"
        return done

    def compile(self, source, shared=False, flags=(), name=None):
        """Build C with this MPI's mpicc. `source` is a file in tests/programs, a path or text."""
        folder = self._folders.mktemp("build")
        if "\n" in str(source):
            path = folder / "program.c"
            path.write_text(source)
        else:
            path = PROGRAMS / source
        target = folder / (name or (f"lib{path.stem}.so" if shared else path.stem))
        kind = ["-shared", "-fPIC"] if shared else []
        rpath = f"-Wl,-rpath,{self.library.parent}"
        command = [*self.compiler(), "-g", "-O1", *kind, path, "-o", target, rpath, *flags]
        # Intel's mpicc does not know where its wheel was installed.
        env = {"I_MPI_ROOT": str(self.mpiexec.parents[1]), **os.environ}
        done = subprocess.run(command, capture_output=True, text=True, env=env)
        assert done.returncode == 0, done.stderr
        return target


@pytest.fixture(scope="session")
def mpi(tmp_path_factory):
    try:
        found = Mpi(tmp_path_factory)
    except mpiscope.Error as error:
        _missing(str(error))
    yield found
    for run in found.started:
        run.close()


@pytest.fixture(scope="session")
def standard_abi(mpi):
    """`mpi`, but it compiles for its vendor's library with the standard ABI."""
    other = copy.copy(mpi)
    other.abi, other.library = "mpi_abi", mpi.library.with_name("libmpi_abi.so.1")
    if not other.library.exists():
        pytest.skip(f"this {mpi.vendor} comes with no library of the standard ABI")
    return other


@pytest.fixture(params=["mpi", "standard_abi"])
def each_abi(request, mpi):
    """`mpi` and then `standard_abi`."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def with_sessions(mpi):
    if mpi.vendor == "Open MPI" and mpi.version[0] < 5:
        pytest.skip("Open MPI 4 has no sessions, nor anything else of MPI 4")


@pytest.fixture(scope="session")
def waited_plainly():
    """`waited_plainly(recording)`, where the first MPI_Session_init must have waited for the last.

    False if the machine was so busy that the last took as long as it was late. By the manual's
    rule that is no `nonlocal_call`.
    """

    def waited_plainly(recording):
        inits = recording.calls().filter(function="MPI_Session_init").sort("start_ns").to_dicts()
        early, late = inits[0], inits[-1]
        lateness_ns = late["start_ns"] - early["start_ns"]
        assert lateness_ns > 1e9
        assert early["end_ns"] > late["start_ns"]
        return late["end_ns"] - late["start_ns"] < 0.9 * lateness_ns

    return waited_plainly


@pytest.fixture(autouse=True)
def _end_jobs(request):
    """End the jobs that a test started itself. Those of wider fixtures were started before this."""
    if "mpi" not in request.fixturenames:
        yield
        return
    started = request.getfixturevalue("mpi").started
    before = len(started)
    yield
    while len(started) > before:
        started.pop().close()


@pytest.fixture(scope="session", autouse=True)
def _own_directories(tmp_path_factory):
    """Tests use neither the developer's IPython profile nor their log."""
    ipython, state = tmp_path_factory.mktemp("ipython"), tmp_path_factory.mktemp("state")
    with mock.patch.dict(os.environ, IPYTHONDIR=str(ipython), XDG_STATE_HOME=str(state)):
        yield


@pytest.fixture(scope="session")
def wait_until():
    """`wait_until(condition, timeout_s=60, what=None)` gives the condition's first true value."""
    return _wait_until


@pytest.fixture(scope="session")
def processes_beside():
    """`processes_beside(pid, "user")`: all in that namespace of a process, with their `words`."""
    return _processes_beside


@pytest.fixture(scope="session")
def missing():
    """`missing(reason)` skips the test, or fails it in CI."""
    return _missing


@pytest.fixture(scope="session")
def chromium():
    """The path of the browser."""
    for name in ("chromium", "chromium-browser", "google-chrome"):
        if path := shutil.which(name):
            return path
    return _missing("no chromium on PATH; on Debian, `apt-get install chromium`")
