"""Which ABI and vendor the probe and the launcher see in libraries that we cannot install.

Each is a stand-in that has only the names which the real one's source gives it.
"""

import subprocess
import sys
from pathlib import Path

import pytest

import mpiscope
from mpiscope.launch.mpi.library import _identify

PROBE = Path(mpiscope.__file__).parent / "probe"
ANY_MPI = """
#include <string.h>
void PMPI_Comm_split(void) {}
void PMPI_Get_version(void) {}
void MPI_Get_library_version(char *text, int *length) { strcpy(text, VERSION); }
"""
OPEN_MPI_6 = "extern char ompi_mpi_comm_null; void *use(void) { return &ompi_mpi_comm_null; }"
INTERNALS = "char ompi_mpi_comm_self, ompi_mpi_comm_null; void ompi_mpi_abort(void) {}"
ASK = """
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include "loader/libmpi.h"
int main(int argc, char **argv) {
    struct object libmpi;
    enum vendor vendor;
    if (!dlopen(argv[1], RTLD_NOW | RTLD_LOCAL) || !find_libmpi(&libmpi))
        return 1;
    printf("%s %d %s", abi_of(&libmpi) ? abi_of(&libmpi) : "unknown",
           find_vendor(&libmpi, &vendor) && vendor == VENDOR_OPEN_MPI,
           basename(internals_of(&libmpi).path));
}
"""

pytestmark = pytest.mark.any_mpi


def compile_c(path, source, *flags):
    subprocess.run(
        ["cc", "-o", path, "-xc", "-", "-xnone", *flags], input=source.encode(), check=True
    )
    return path


def stand_in(path, version, source="", *flags):
    return compile_c(path, ANY_MPI + source, "-shared", "-fPIC", f'-DVERSION="{version}"', *flags)


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    sources = [PROBE / "loader" / name for name in ("libmpi.c", "objects.c")]
    path = tmp_path_factory.mktemp("ask") / "ask"
    compile_c(path, ASK, *sources, "-D_GNU_SOURCE", f"-I{PROBE}", "-ldl")
    return lambda library: subprocess.check_output([path, library], text=True).split()


@pytest.mark.parametrize(("name", "abi"), [("libmpi.so", "openmpi"), ("libmpi_abi.so", "mpi_abi")])
def test_open_mpi_6_keeps_its_variables_in_another_library(ask, tmp_path, name, abi):
    internals = compile_c(tmp_path / "libopen_mpi.so", INTERNALS, "-shared", "-fPIC")
    library = stand_in(tmp_path / name, "Open MPI v6.0.0", OPEN_MPI_6, internals)
    assert ask(library) == [abi, "1", "libopen_mpi.so"]
    found = _identify(sys.executable, {}, library)
    assert (found.abi, found.vendor, found.version) == (abi, "Open MPI", (6, 0, 0))


def test_the_standard_abi_of_an_unknown_vendor_runs_unwatched_with_one_warning(mpi, ask, tmp_path):
    library = stand_in(tmp_path / "libmpi_abi.so.1", "Other MPI 1.0")
    assert ask(library) == ["unknown", "0", "libmpi_abi.so.1"]
    found = _identify(sys.executable, {}, library)
    assert (found.abi, found.vendor, str(found)) == ("unknown", "unknown", "Other MPI 1.0")

    main = (
        "#include <dlfcn.h>\nint main(int n, char **words) { return !dlopen(words[1], RTLD_NOW); }"
    )
    run = mpi.watch(compile_c(tmp_path / "program", main, "-ldl"), args=[library])
    assert run.status == 0
    (warning,) = run.stderr.splitlines()
    assert "libmpi_abi.so.1 runs unwatched: it derives from neither Open MPI nor MPICH" in warning
    assert run.recording.ranks().is_empty()
