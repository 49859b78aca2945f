import json
import subprocess
from pathlib import Path

import polars as pl
import pytest

import mpiscope
from mpiscope.collect.client.collector import Collector

MEET = """#include <mpi.h>
static int (*volatile stored)(MPI_Comm) = MPI_Barrier;
int meet(void) { return MPI_Barrier(MPI_COMM_WORLD) + stored(MPI_COMM_WORLD); }
"""


@pytest.fixture(scope="module")
def arguments(mpi):
    sealed = mpi.compile(MEET, shared=True, flags=["-Wl,-z,now,-z,relro"])
    return [mpi.library, sealed, mpi.compile(MEET, shared=True)]


def barriers(recording):
    profile = recording.profile(ranks=[0]).filter(function="MPI_Barrier")
    return {code.split("# ")[1]: calls for code, calls in profile.select("code", "calls").rows()}


BY_ROUTE = {"by mpi4py": 1, "by ctypes": 1, "by a compiled library": 4}


def test_every_function_is_intercepted_whoever_calls(mpi, arguments):
    run = mpi.watch("calls/callers.py", args=arguments)
    assert run.status == 0, run.stderr
    assert barriers(run.recording) == BY_ROUTE
    report = json.loads(run.stdout)
    assert report["wrapped"] == report["present"]
    assert not report["probe_exports_mpi"]

    symbols = subprocess.check_output(["nm", "-D", "--defined-only", mpi.library], text=True)
    profiled = {line.split()[-1][1:] for line in symbols.splitlines() if " T PMPI_" in line}
    # The standard has removed these, or never had them.
    removed = "Address|Errhandler_(create|get|set)|Type_(extent|hindexed|hvector|lb|ub|struct)"
    removed += "|Session_set_info"
    missed = pl.Series(sorted(profiled - set(report["wrapped"])), dtype=pl.String)
    assert missed.filter(~missed.str.contains(f"^MPI_({removed})$")).to_list() == []


def test_attaching_late_catches_what_was_loaded_and_detaching_restores_it(mpi, arguments, tmp_path):
    collector = Collector(tmp_path, {}, 2, 10**9)
    try:
        done = mpi.run(
            "calls/callers.py", args=[*arguments, json.dumps(collector.attach_settings())]
        )
    finally:
        collector.close()
    recording = mpiscope.open(tmp_path)
    assert barriers(recording) == BY_ROUTE
    assert recording.ranks()["state"].to_list() == ["finished"] * 2
    report = json.loads(done.stdout)
    assert report["wrapped"] == report["present"]
    assert report["restored"]
    assert not report["segment_left"]


def test_our_definitions_of_the_abi_match_the_librarys_header(each_abi):
    mpi = each_abi
    integers = """ANY_SOURCE ANY_TAG PROC_NULL ROOT UNDEFINED CART GRAPH DIST_GRAPH SUCCESS IN_PLACE
        ERR_TRUNCATE ERR_IN_STATUS ERR_PENDING STATUS_IGNORE COMM_NULL COMM_WORLD COMM_SELF
        REQUEST_NULL NO_OP INFO_NULL ERRORS_RETURN ERR_ARG ERR_INTERN MODE_NOSUCCEED THREAD_SINGLE
        THREAD_FUNNELED THREAD_SERIALIZED THREAD_MULTIPLE"""
    types = """Comm Datatype Errhandler File Group Info Message Op Request Session Win Status Aint
        Count Offset Fint T_cvar_handle T_enum T_pvar_handle T_pvar_session"""
    if mpi.vendor == "Open MPI" and mpi.version[0] < 5:
        types = types.replace("Session", "")
    if mpi.abi == "mpi_abi":
        types = types.replace("Fint", "")
    values = [f"MPI_{name}" for name in integers.split()]
    values += [f"sizeof(MPI_{name})" for name in types.split()]
    values += [f"offsetof(MPI_Status, MPI_{name})" for name in ("SOURCE", "TAG", "ERROR")]
    vendor = {"Open MPI": "OPEN_MPI", "MPICH": "MPICH", "Intel MPI": "INTEL"}[mpi.vendor]
    listing = ", ".join(f"(long)({value})" for value in values)
    ours = mpi.compile(
        f"""#include <dlfcn.h>
        #include <string.h>
        #include "abi/abi.h"
        static void *find(const char *name) {{ return dlsym(0, name); }}
        void ours(long *out) {{
            abi_bind(VENDOR_{vendor}, find);
            long values[] = {{{listing}}};
            memcpy(out, values, sizeof values);
        }}
        long decode(MPI_Status *s) {{ return 2 * abi_status_bytes(s) + abi_status_cancelled(s); }}
        int kinds(MPI_Comm c, MPI_Datatype t, MPI_Win w, MPI_File f) {{
            return abi_is_comm(c) + 2 * abi_is_datatype(t) + 4 * abi_is_window(w) + abi_is_file(f);
        }}
        """,
        shared=True,
        flags=[f"-DABI_{mpi.abi.upper()}", f"-I{Path(mpiscope.__file__).parent}/probe"],
    )
    theirs = mpi.compile(
        f"""#include <mpi.h>
        #include <stddef.h>
        #include <stdio.h>
        void ours(long *);
        long decode(MPI_Status *);
        int kinds(MPI_Comm, MPI_Datatype, MPI_Win, MPI_File);
        int main(void) {{
            MPI_Status status;
            MPI_Init(0, 0);
            long real[] = {{{listing}}}, own[{len(values)}];
            ours(own);
            for (int i = 0; i < {len(values)}; i++)
                printf("%d ", real[i] == own[i]);
            MPI_Status_set_elements_x(&status, MPI_BYTE, 5000000000);
            MPI_Status_set_cancelled(&status, 1);
            printf("%ld %d %d %d", decode(&status), MPI_STATUS_IGNORE == MPI_STATUSES_IGNORE,
                   kinds(MPI_COMM_SELF, MPI_INT, MPI_WIN_NULL, MPI_FILE_NULL),
                   kinds(MPI_COMM_NULL, MPI_DATATYPE_NULL, MPI_WIN_NULL, MPI_FILE_NULL));
            return MPI_Finalize();
        }}
        """,
        flags=[ours],
    )
    *equal, decoded, one_ignore, valid, null = mpi.run(theirs, ranks=1).stdout.split()
    assert dict(zip(values, equal, strict=True)) == dict.fromkeys(values, "1")
    assert (decoded, one_ignore, valid, null) == ("10000000001", "1", "3", "0")
