"""Which integer cvars take words such as "yes"."""

import pytest

from mpiscope import mpit
from mpiscope.mpit._values import Codec
from mpiscope.mpit._vendors import is_switch


def parse(name, description, choices, value):
    codec = Codec(name, "MPI_INT", choices, is_switch=is_switch(name, description, choices))
    return codec.encode(value, 1)[0]


@pytest.mark.parametrize(
    "cvar",
    [
        ("MPIR_CVAR_BCAST_IS_NON_BLOCKING", "If set to true, sends do not block.", {}),
        ("MPIR_CVAR_OFI_SKIP_IPV6", "", {}),
        ("pml_monitoring_enable", "", {}),
        ("mpiscope_recording", "", {"off": 0, "on": 1}),
    ],
)
def test_a_switch_takes_words(cvar):
    assert [parse(*cvar, value) for value in ("yes", " Off", "1")] == [1, 0, 1]


@pytest.mark.parametrize(
    "cvar",
    [
        ("MPIR_CVAR_BCAST_MIN_PROCS", "The least number of processes.", {}),
        ("MPIR_CVAR_THROTTLE_COUNT", "Applies when throttling is true.", {}),
        ("MPIR_CVAR_POLLS_BEFORE_YIELD", "A value of 0 disables yielding.", {}),
        ("coll_tuned_bcast_algorithm", "Used if rules are true.", {"ignore": 0, "linear": 1}),
    ],
)
def test_a_count_or_a_choice_does_not(cvar):
    assert parse(*cvar, "1") == 1
    with pytest.raises(mpit.InvalidValueError, match="not 'yes'"):
        parse(*cvar, "yes")
