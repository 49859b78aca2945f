"""Programs in C, C++ and Fortran, built as their users would, with no knowledge of mpiscope."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import polars as pl
import pytest

from mpiscope.analysis.query.paths import frames_of
from mpiscope.recording.reader import Reader

SOURCES = Path(__file__).parents[2] / "programs" / "compiled"
EXCHANGE = [("MPI_Irecv", 1), ("MPI_Barrier", 3), ("MPI_Barrier", 1)]
EXCHANGE += [("MPI_Send", 1), ("MPI_Wait", 1), ("MPI_Allreduce", 1)]


@pytest.fixture
def build(tmp_path, missing):
    def build(compiler, source, *flags):
        name, *options = [compiler] if isinstance(compiler, str) else compiler
        path = shutil.which(name) or missing(f"needs {name}")
        prefix = Path(path).parents[1]
        command = [
            path,
            *options,
            *flags,
            SOURCES / source,
            "-o",
            "ring",
            f"-Wl,-rpath,{prefix}/lib",
        ]
        # Intel's compilers do not know where their wheel was installed.
        env = {"I_MPI_ROOT": str(prefix), **os.environ}
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env)
        assert done.returncode == 0, done.stderr
        return tmp_path / "ring"

    return build


def check_exchanges(run, source, callers):
    """Each of `callers` makes one exchange, whose every call is on its own line."""
    assert (run.status, run.stdout) == (0, "1\n"), run.stderr
    profile = run.recording.profile(ranks=[1])
    assert set(profile["file"]) == {str(SOURCES / source)}
    for caller in callers:
        rows = profile.filter(caller=caller).select("function", "calls", "code").rows()
        assert sorted(row[:2] for row in rows) == sorted(EXCHANGE)
        misplaced = [(function, code) for function, _, code in rows if f"{function}(" not in code]
        # GNU Fortran 12 itself gives this call of Open MPI's module its procedure's first line.
        assert misplaced in ([], [("MPI_Wait", "subroutine pass_on(rank, got)")])
    snapshot = Reader(run.path).snapshot()
    for site in snapshot.table("sites").filter(pl.col("caller").is_in(callers)).to_dicts():
        main, *_, last = frames_of(snapshot, site["path"])
        assert (main.function, last.line, site["method"]) == ("main", site["line"], None)
    messages = run.recording.messages().drop_nulls("received_ns")
    expected = sorted([(0, 1, 7, 4), (1, 0, 7, 4)] * len(callers))
    assert sorted(messages.select("source", "dest", "tag", "bytes").rows()) == expected


def test_c(mpi, build):
    run = mpi.watch(build(mpi.compiler("mpicc"), "ring.c", "-g", "-O2"))
    check_exchanges(run, "ring.c", ["pass_on"])
    assert run.recording.calls(ranks=[1]).select("function", "line", "sent_bytes").rows() == [
        ("MPI_Init", 19, 0),
        ("MPI_Irecv", 7, 0),
        *(("MPI_Barrier", line, 0) for line in (9, 9, 9, 10)),
        ("MPI_Send", 11, 4),
        ("MPI_Wait", 12, 0),
        ("MPI_Allreduce", 13, 4),
        ("MPI_Finalize", 24, 0),
    ]


@pytest.mark.any_mpi
def test_cpp(mpi, build):
    run = mpi.watch(build(mpi.compiler("mpicxx"), "ring.cpp", "-g", "-O1"))
    check_exchanges(run, "ring.cpp", ["ring::Link<int>::pass_on(int)"])


# The wheels have no Fortran. Debian's libraries are not the ones that mpi4py loads, so this also
# shows that a program is launched by its own MPI.
@pytest.mark.any_mpi
@pytest.mark.parametrize("compiler", ["mpifort.openmpi", "mpifort.mpich"])
def test_fortran(mpi, build, compiler):
    run = mpi.watch(build(compiler, "ring.f90", "-g", "-w"))
    check_exchanges(run, "ring.f90", [f"by_{way}::pass_on" for way in ("header", "module", "f08")])
    assert set(run.recording.profile().filter(function="MPI_Init")["caller"]) == {"main program"}


@pytest.mark.any_mpi
@pytest.mark.filterwarnings("ignore::mpiscope.IncompleteWarning")
def test_fortran_is_sampled(mpi, build, wait_until):
    with mpi.start(build("mpifort.openmpi", "working.f90", "-g", "-O2"), ranks=1) as run:

        def below_a_line():
            rows = run.recording.hotspots().filter(pl.col("inside").str.contains("sin"))
            return rows.height and rows.row(0, named=True)

        found = wait_until(below_a_line, what="a sample in sin")
    assert (found["function"], found["line"]) == ("physics::chemistry", 8)


@pytest.mark.any_mpi
def test_without_debug_information(mpi, build):
    recording = mpi.record(build(mpi.compiler("mpicc"), "ring.c", "-O1"))
    sends = recording.profile(ranks=[0]).filter(function="MPI_Send")
    assert sends.select("file", "line", "code").rows() == [("ring", None, "in pass_on")]
    assert "in pass_on" in recording.view("call_sites")._repr_html_()


@pytest.mark.any_mpi
def test_a_program_that_only_links_python_has_its_own_lines(mpi, build, missing):
    # It must be the version that mpiscope is built for, and Debian's will do.
    name = f"libpython{sysconfig.get_python_version()}.so.1.0"
    folders = (sysconfig.get_config_var("LIBDIR"), *Path("/usr/lib").glob("*-linux-gnu"))
    found = [path for folder in folders if (path := Path(folder, name)).exists()]
    library = found[0] if found else missing(f"needs {name}")
    flags = ["-Wl,--no-as-needed", library]
    # The system's folder needs no rpath, and with one its PMIx would hide the wheel's.
    if library.parent.parent != Path("/usr/lib"):
        flags.append(f"-Wl,-rpath,{library.parent}")
    run = mpi.watch(build(mpi.compiler("mpicc"), "ring.c", "-g", *flags))
    check_exchanges(run, "ring.c", ["pass_on"])


@pytest.mark.any_mpi
@pytest.mark.parametrize("options_from", ["the program", "the job's script"])
def test_a_program_with_address_sanitizer(mpi, build, tmp_path, options_from):
    """The options turn off the search for leaks, since MPI has its own."""
    flags, script = ["-g", "-fsanitize=address"], []
    if options_from == "the program":
        flags.append(source := tmp_path / "options.c")
        source.write_text('const char *__asan_default_options(void) { return "detect_leaks=0"; }')
    else:
        script = ["env", "ASAN_OPTIONS=detect_leaks=0"]
    run = mpi.watch([*script, build(mpi.compiler("mpicc"), "ring.c", *flags)])
    check_exchanges(run, "ring.c", ["pass_on"])
