"""Events and drops, and all else that tools add to MPI_T."""

import re
import subprocess
from pathlib import Path

import pytest

import mpiscope

PROBE = Path(mpiscope.__file__).parent / "probe"
OURS, NATIVE = "mpiscope_message_sent", "unexp_message_enqueued"


@pytest.fixture(scope="module")
def drops_run(mpi):
    return mpi.watch("mpit_drops.py", args=[OURS])


@pytest.fixture(scope="module", params=["alone", "watched"])
def native_output(request, mpi, drops_run):
    if NATIVE not in drops_run.recording.catalog()["name"]:
        pytest.skip("this library raises no events; `make test-all` builds one that does")
    start = mpi.run if request.param == "alone" else mpi.watch
    return start("mpit_drops.py", args=[NATIVE]).stdout


@pytest.fixture(scope="module")
def added_run(mpi, build_tool):
    tool = build_tool("mpit_tool.c")
    return mpi.watch("mpit_added.py", args=[tool], tools=[tool], cvars={"adder_limit": 4})


@pytest.mark.checks_of("mpit_drops.py")
def test_drops_of_added_events(drops_run, judge, check):
    judge(drops_run.stdout, check)


@pytest.mark.checks_of("mpit_drops.py")
def test_drops_of_the_librarys_events(native_output, judge, check):
    judge(native_output, check)


@pytest.mark.checks_of("mpit_added.py")
def test_additions(added_run, judge, check):
    judge(added_run.stdout, check)


def test_the_programs_own_drops_are_shown_with_those_never_reported(drops_run, view_text):
    drops = drops_run.recording.drops().filter(stage="event", name=OURS)
    assert drops["count"].sum() == 5 + 5 + 9 + 3
    text = view_text(drops_run.recording, "dropped")
    assert f"{OURS} from mpiscope_calls 22" in text
    assert "No callback was at MPI_RESTRICTED or above. 5 not reported to the tool" in text


def test_c_code_is_warned_of_silence_once_a_rank(added_run):
    assert added_run.status == 0
    assert added_run.stderr.count("mpiscope: ") == 2
    assert added_run.stderr.count("mpiscope_collective_entered demands MPI_RESTRICTED") == 2


def test_unmodified_code_sees_additions_only_with_expose_mpit(mpi):
    client = mpi.compile("mpit_client.c")
    alone = mpi.run(client, ranks=1).stdout
    assert alone.endswith("ours 0\nmoved 0\nno pvar\n")
    assert mpi.watch(client, ranks=1).stdout == alone
    cvars, pvars = map(int, re.findall(r"vars (\d+)", alone))
    exposed = mpi.watch(client, ranks=1, tools=["expose_mpit"]).stdout
    assert exposed == f"cvars {cvars + 2}\npvars {pvars + 7}\nours 2\nmoved 0\npvar 40 0\n"


@pytest.mark.any_mpi
def test_python_sees_each_addition_once_with_expose_mpit(mpi):
    source = """
from mpi4py import MPI
from mpiscope import mpit
print([v.name for v in mpit.cvars()].count("mpiscope_recording"), mpit.cvars()[0].provider)
"""
    run = mpi.watch(mpi.script(source), ranks=1, tools=["expose_mpit"])
    assert run.stdout == f"1 {mpi.vendor}\n"


def test_the_probes_constants_are_those_of_mpi_h(each_abi):
    mpi = each_abi
    header = (PROBE / "mpit" / "constants.h").read_text()
    claims = [f"{name} == MPI_{name}" for name in set(re.findall(r"(T_\w+) =", header))]
    for name in set(re.findall(r"define T_(\w+)\(", header)):
        claims.append(f"T_{name}(find) == MPI_{'T_' * name.startswith('PVAR')}{name}")
    assert len(claims) == 22
    if mpi.vendor == "Open MPI" and mpi.version < (6,):
        claims.remove("T_SOURCE_UNORDERED == MPI_T_SOURCE_UNORDERED")
    checks = "".join(f'if (!({claim})) puts("{claim}");\n' for claim in claims)
    source = (
        '#include <dlfcn.h>\n#include <mpi.h>\n#include <stdio.h>\n#include "mpit/constants.h"\n'
        "#define find(name) dlsym(NULL, name)\n"
        f'int main(void) {{\n{checks}puts("end"); return MPI_Wtick == NULL; }}'
    )
    flags = ["-I", PROBE, f"-DABI_{mpi.abi.upper()}", "-ldl", "-O0"]
    assert subprocess.check_output([mpi.compile(source, flags=flags)], text=True) == "end\n"
