"""What the probe's C and the Python side each state for themselves."""

from pathlib import Path

from mpiscope.protocol.ticket import PRESTARTED_SUFFIX

RELAY_C = Path(__file__).parents[3] / "mpiscope" / "probe" / "process" / "relay.c"


def test_ranks_look_for_the_prestarted_relay_under_its_name():
    assert f'#define PRESTARTED_SUFFIX "{PRESTARTED_SUFFIX}"\n' in RELAY_C.read_text()
