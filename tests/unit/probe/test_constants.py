"""What the probe's C and the Python side each state for themselves."""

import re
from pathlib import Path

from mpiscope.launch.mpi.rank_variables import RANK_VARIABLES
from mpiscope.protocol.ticket import PRESTARTED_SUFFIX

RELAY_C = Path(__file__).parents[3] / "mpiscope" / "probe" / "process" / "relay.c"


def test_ranks_look_for_the_prestarted_relay_under_its_name():
    assert f'#define PRESTARTED_SUFFIX "{PRESTARTED_SUFFIX}"\n' in RELAY_C.read_text()


def test_the_probe_reads_the_same_launchers_variables():
    header = (RELAY_C.parents[1] / "loader" / "launcher.h").read_text()
    lists = [
        set(re.findall(r'"(\w+)"', each)) for each in re.findall(r"\[\] = \{(.*?)\}", header, re.S)
    ]
    ranks = {each.rank for each in RANK_VARIABLES}
    sizes = {each.size for each in RANK_VARIABLES if each.size}
    assert lists == [ranks, ranks, sizes, sizes]
