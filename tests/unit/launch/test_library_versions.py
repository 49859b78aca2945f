"""Reading what MPI_Get_library_version says."""

from types import SimpleNamespace

import pytest

from mpiscope.dashboard.views.run_info import library_name
from mpiscope.launch.mpi.identify import parse_version

CRAY = "MPI VERSION    : CRAY MPICH version 8.1.28.2 (ANL base 3.4a2)\nMPI BUILD INFO : Wed Nov 15"
MPICH = "MPICH Version:      5.0.2\nMPICH Release date: today"
INTEL = "Intel(R) MPI Library 2021.18 for Linux* OS\n"


@pytest.mark.parametrize(
    ("said", "vendor", "version"),
    [
        (CRAY, "CRAY MPICH", (8, 1, 28, 2)),
        (MPICH, "MPICH", (5, 0, 2)),
        (INTEL, "Intel MPI", (2021, 18)),
        ("MVAPICH2 Version      :\t2.3.7\n", "MVAPICH2", (2, 3, 7)),
        ("Open MPI v4.1.4, package: Debian OpenMPI", "Open MPI", (4, 1, 4)),
    ],
)
def test_vendor_and_version(said, vendor, version):
    assert parse_version(said) == (vendor, version)


@pytest.mark.parametrize(
    ("said", "name"), [(CRAY, "CRAY MPICH 8.1.28.2 (ANL base 3.4a2)"), (MPICH, "MPICH 5.0.2")]
)
def test_the_name_on_the_page(said, name):
    assert library_name(SimpleNamespace(info={"mpi": said})) == name
