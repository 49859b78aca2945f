"""The probe for aarch64, in compiled ranks that qemu-user runs. `make test-aarch64` builds it.

The relay and the hub are this machine's. They read another counter than the ranks, so the times of
these recordings mean nothing, and only counts, paths and findings are looked at.
"""

import os
import subprocess
import warnings
from pathlib import Path

import pytest

SOURCE = """#include <mpi.h>
int main(int count, char **words) {
    int rank, number = 1;
    float fraction;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int turn = 0; turn < 100; turn++)
        MPI_Allreduce(MPI_IN_PLACE, &number, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    if (rank == 0)
        MPI_Send(&number, 1, MPI_INT, 1, 0, MPI_COMM_WORLD);
    else
        MPI_Recv(&fraction, 1, MPI_FLOAT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return MPI_Finalize();
}
"""


@pytest.fixture
def emulated(tmp_path):
    build = Path(os.environ["AARCH64_BUILD"])
    (tmp_path / "ring.c").write_text(SOURCE)
    mpich = build / "mpich"
    flags = ["-g", f"-I{mpich}/include", mpich / "lib/libmpi.so.12", f"-Wl,-rpath,{mpich}/lib"]
    command = ["aarch64-linux-gnu-gcc", "ring.c", "-o", "ring", *flags]
    subprocess.run([*command, "-Wl,--allow-shlib-undefined"], cwd=tmp_path, check=True)
    preload = f"LD_PRELOAD={build}/probe/libmpiscope_boot.so"
    return ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-E", preload, tmp_path / "ring"]


def test_calls_their_lines_and_a_fault_are_recorded(mpi, emulated):
    recording = mpi.record(emulated, sample_rate=0)
    with warnings.catch_warnings(action="ignore"):
        reductions = recording.profile().filter(function="MPI_Allreduce")
        errors = [each for each in recording.diagnose() if each.severity == "error"]
    assert sorted(reductions.select("rank", "line", "calls").rows()) == [(0, 8, 100), (1, 8, 100)]
    assert [(each.kind, [site.line for site in each.sites]) for each in errors] == [
        ("type_mismatch", [10, 12])
    ]
