"""Naming the addresses of real binaries. Each program prints its own return addresses."""

import ctypes
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mpiscope.collect import sources
from mpiscope.collect.naming import demangling, libraries
from mpiscope.protocol.batch import Frame

LIBRARY = """\
void note(void);
__attribute__((noinline)) static void hidden(void);
void exported(void) { note(); hidden(); note(); }
static void hidden(void) { note(); note(); }
"""
PROGRAM = """\
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <bits/stl_function.h>
extern "C" void exported();
extern "C" __attribute__((noinline)) void note() {
    char *address = (char *)__builtin_return_address(0);
    Dl_info info;
    link_map *object;
    dladdr1(address, &info, (void **)&object, RTLD_DL_LINKMAP);
    printf("%ld\\n", (long)(address - object->l_addr));
}
namespace grid {
struct Cell { bool operator<(const Cell &) const { note(); return true; } };
static inline void compare() { std::less<Cell>()(Cell(), Cell()); }
template <class T> __attribute__((noinline)) T sweep(T value) {
    compare();
    return value;
}
}
int main(int count, char **) {
    grid::sweep(count);
    exported();
}
"""


class Built:
    """The program, its library, and the return addresses in each."""

    def __init__(self, folder, *flags):
        self.program, self.library = str(folder / "solver"), str(folder / "libwork.so")
        self.source = folder / "solver.cpp"
        self.source.write_text(PROGRAM)
        (folder / "work.c").write_text(LIBRARY)
        common = ["-O2", "-fno-optimize-sibling-calls", "-fno-toplevel-reorder", *flags]
        shared = ["-fPIC", "-shared", folder / "work.c", "-o", self.library]
        subprocess.run(["gcc", *common, *shared], check=True)
        subprocess.run(["g++", *common, self.source, self.library, "-o", self.program], check=True)
        self.inlined, *self.in_library = map(int, subprocess.check_output(self.program).split())

    def copy(self, folder, strip=None):
        folder.mkdir(parents=True, exist_ok=True)
        copies = [shutil.copy2(each, folder) for each in (self.program, self.library)]
        if strip:
            subprocess.run(["strip", strip, *copies], check=True)
        return copies


@pytest.fixture(scope="module")
def built(tmp_path_factory, missing):
    if not all(map(shutil.which, ("g++", "addr2line"))):
        missing("needs g++ and binutils")
    return Built(tmp_path_factory.mktemp("built"), "-g")


def brief(binary, offset):
    (frames,) = sources.native_frames(binary, [offset])
    return [(frame.function, frame.library) for frame in frames]


def test_inlined_frames_have_their_lines_and_a_system_header_is_a_library(built):
    (frames,) = sources.native_frames(built.program, [built.inlined])
    assert [(each.function, each.library) for each in frames] == [
        ("grid::sweep", None),
        ("compare", None),
        ("std::less::operator()", "libstdc++"),
        ("grid::Cell::operator<", None),
    ]
    assert frames[0] == Frame("grid::sweep", str(built.source), 17, "compare();", None, True)
    assert [each.line for each in frames if each.library is None] == [17, 15, 14]


def test_a_shared_library_is_the_users_own_unless_it_is_installed(built, tmp_path):
    assert brief(built.library, built.in_library[1]) == [("hidden", None)]
    (tmp_path / "prefix/lib/pkgconfig").mkdir(parents=True)
    for folder, name in (("site-packages/pack", "pack"), ("prefix/lib", "libwork")):
        _, library = built.copy(tmp_path / folder)
        ((frame,),) = sources.native_frames(library, built.in_library[1:2])
        assert (frame.function, frame.line, frame.code, frame.library) == ("hidden", 4, None, name)


def test_without_debug_information_only_the_program_is_the_users_own(built, tmp_path):
    program, library = built.copy(tmp_path, "--strip-debug")
    assert sources.native_frames(program, [built.inlined]) == [
        (Frame("grid::sweep", "solver", None, None, None, True),)
    ]
    assert brief(library, built.in_library[1]) == [("hidden", "libwork")]


def test_an_address_outside_every_symbol_never_gets_its_neighbours_name(built, tmp_path):
    _, library = built.copy(tmp_path, "--strip-all")
    named = (Frame("exported", "libwork.so", None, None, "libwork", True),)
    unnamed = (Frame(None, "libwork.so", None, None, "libwork", True),)
    assert sources.native_frames(library, built.in_library) == [named, unnamed, unnamed, named]
    (site,) = sources.native_sites(library, built.in_library[1:2])
    assert site.caller == f"libwork.so+{built.in_library[1]:#x}"


def test_debug_information_in_a_file_of_its_own(built, tmp_path):
    program, _ = built.copy(tmp_path)
    subprocess.run(["objcopy", "--only-keep-debug", program, f"{program}.debug"], check=True)
    subprocess.run(["objcopy", "-S", f"--add-gnu-debuglink={program}.debug", program], check=True)
    assert brief(program, built.inlined) == brief(built.program, built.inlined)


def test_start_up_code_is_libcs(built):
    with open(built.program, "rb") as file:
        entry = int.from_bytes(file.read(32)[24:], "little")
    assert brief(built.program, entry + 1) == [("_start", "libc")]


def test_libc_and_python_are_libraries():
    def brief_of(function):
        address = ctypes.cast(function, ctypes.c_void_p).value
        found = (ctypes.c_void_p * 4)()
        assert ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), found)
        path = ctypes.string_at(found[0]).decode()
        path = path if ".so" in path else sys.executable
        # A program that is not position-independent has no load bias.
        bias = found[1] if ctypes.string_at(found[1] + 16, 1) == b"\3" else 0
        return brief(os.path.realpath(path), address - bias + 1)[0]

    assert brief_of(ctypes.CDLL(None).qsort_r) == ("qsort_r", "libc")
    assert brief_of(ctypes.pythonapi.PyList_Sort) == ("PyList_Sort", "python")


def test_without_binutils_symbols_are_still_named(built, tmp_path, monkeypatch):
    _, library = built.copy(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert brief(library, built.in_library[1]) == [("hidden", "libwork")]


@pytest.mark.parametrize("size", [None, 0, 40, 3000])
def test_a_missing_or_damaged_file_gives_its_library(built, tmp_path, size):
    _, library = built.copy(tmp_path)
    os.remove(library) if size is None else os.truncate(library, size)
    assert brief(library, built.in_library[0]) == [(None, "libwork")]


def test_threads_share_one_reading_of_the_debug_information(built, tmp_path, monkeypatch):
    program, _ = built.copy(tmp_path)
    offsets = list(range(built.inlined - 200, built.inlined + 200))
    expected, started, start = sources.native_frames(built.program, offsets), [], subprocess.Popen

    def counted(command, **options):
        started.append(command[0])
        return start(command, **options)

    monkeypatch.setattr(subprocess, "Popen", counted)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda each: sources.native_frames(program, [each])[0], offsets))
    assert found == expected
    assert started.count("addr2line") == 1


def test_a_rebuilt_binary_is_read_again_only_for_new_ranks(built, tmp_path):
    _, library = built.copy(tmp_path)
    assert brief(library, built.in_library[0]) == [("exported", None)]
    subprocess.run(["strip", library, "-o", tmp_path / "new"], check=True)
    os.replace(tmp_path / "new", library)
    assert brief(library, built.in_library[1]) == [("hidden", None)]
    sources.forget_rebuilt()
    assert brief(library, built.in_library[1]) == [(None, "libwork")]


def test_a_source_that_is_newer_than_its_binary_is_not_quoted(built, tmp_path):
    program, _ = built.copy(tmp_path)
    os.utime(program, (0, built.source.stat().st_mtime - 1))
    frame = sources.native_frames(program, [built.inlined])[0][0]
    assert (frame.line, frame.code, frame.library) == (17, None, None)


def test_names_are_short_enough_to_read(built):
    names = {
        "_ZN9LAMMPS_NS9PairLJCut7computeEii": "LAMMPS_NS::PairLJCut::compute",
        "_ZNSt6vectorIiSaIiEE9push_backERKi.isra.0": "std::vector::push_back",
        "_ZN12_GLOBAL__N_14workEv._omp_fn.0": "work",
        "_ZZ4stepiENKUlvE_clEv": "step::{lambda#1}::operator()",
        "_ZStlsISt11char_traitsIcEERSt13basic_ostreamIcT_ES5_PKc": "std::operator<<",
        "_ZN1AIiEptEv": "A::operator->",
        "_Z4nameB5cxx11v": "name",
        "_Znwm": "operator new",
        "relax.constprop.0.cold": "relax",
        "MAIN__": "main program",
        "MAIN__._omp_fn.0": "main program",
        "__heat_MOD_step.part.0": "heat::step",
        "heat_mp_step_": "heat::step",
        "_QMheatPstep": "heat::step",
        "dgemm_": "dgemm",
        "__pyx_pw_6mpi4py_3MPI_4Comm_23Allreduce": "mpi4py.MPI.Comm.Allreduce",
        "__pyx_f_5numpy_6random_7_common_cont": "numpy.random._common.cont",
        "__pyx_pf_4grid_4Cell_2__init__.isra.0": "grid.Cell.__init__",
    }
    assert demangling.short_names(names) == names


@pytest.mark.parametrize(
    ("path", "library", "is_installed"),
    [
        ("/usr/lib/x86_64-linux-gnu/libmpi.so.40.30.4", "libmpi", True),
        ("/lib64/libc-2.28.so", "libc", True),
        ("/usr/bin/lmp", "lmp", True),
        ("/usr/bin/python3.11", "python", True),
        ("/env/lib/python3.11/site-packages/numpy.libs/libopenblas-1a.so", "numpy", True),
        ("/usr/lib/python3.11/lib-dynload/_json.cpython-311.so", "_json", True),
        ("/home/me/.cache/fenics/libffcx_forms.so", "libffcx_forms", True),
        ("/home/me/project/lib/libmine.so", "libmine", False),
        ("/usr/src/app/solver", "solver", False),
        ("[vdso]", "vdso", False),
    ],
)
def test_where_a_binary_lies_says_whose_it_is(path, library, is_installed):
    assert (libraries.library_of(path), libraries.is_installed(path)) == (library, is_installed)
