"""The probe's libraries load on glibc 2.17, whichever version they were built on."""

import re
import subprocess

from mpiscope.probe import files


def read_elf(library, option):
    return subprocess.check_output(["readelf", "--wide", option, library], text=True)


def test_no_symbol_is_newer_than_2_17():
    """To mend a failure, name the function in `probe/glibc`, or make its system call directly."""
    libraries = list(files.directory().glob("*.so"))
    assert files.boot_library() in libraries
    imports = {
        (name, version)
        for library in libraries
        for name, version in re.findall(r"(\w+)@GLIBC_([\d.]+)", read_elf(library, "--dyn-syms"))
    }
    assert "getenv" in dict(imports)
    assert {each for each in imports if [*map(int, each[1].split("."))] > [2, 17]} == set()


def test_they_ask_for_the_libraries_that_held_their_functions_then():
    def needed(library):
        return set(re.findall(r"NEEDED.*\[(.*)]", read_elf(library, "--dynamic")))

    assert needed(files.boot_library()) == {"libc.so.6", "libdl.so.2"}
    assert needed(files.core_library("openmpi")) >= {"libdl.so.2", "libpthread.so.0"}
