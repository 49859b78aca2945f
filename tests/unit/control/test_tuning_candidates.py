"""Which settings the tuner tries for a profile, and how it shows them."""

import pytest

from mpiscope import Error
from mpiscope.analysis.tuning import as_html, as_text
from mpiscope.control.tuning.candidates import assignments, check_named, choose
from mpiscope.control.tuning.profile import Profile, Traffic
from mpiscope.control.tuning.tuner import environment
from mpiscope.protocol.tuning import Trial, TuningState


def catalog(provider, **cvars):
    """A list is the choices, of which the first is in force."""
    return {
        name: {
            "provider": provider,
            "value": given[0] if isinstance(given, list) else given,
            "choices": given if isinstance(given, list) else None,
            "description": "Preset identifier$ range: 0-3",
        }
        for name, given in cvars.items()
    }


OPEN_MPI = catalog(
    "Open MPI",
    coll_tuned_allreduce_algorithm=["ignore", "ring", "rabenseifner"],
    coll_tuned_alltoall_algorithm=["ignore", "pairwise", "modified_bruck", "two_proc"],
    coll_tuned_use_dynamic_rules="false",
    btl_sm_eager_limit="4096",
    btl_sm_max_send_size="32768",
    btl_tcp_eager_limit="65536",
)


def profile(cvars, hosts=1, messages=(0, ()), **collectives):
    calls = {name: Traffic(share, (size,)) for name, (share, size) in collectives.items()}
    return Profile(4, hosts, calls, Traffic(*messages), cvars)


def tried(*args, **keywords):
    chosen = choose(profile(*args, **keywords), None)
    return [(each.name, [setting.value for setting in each.settings]) for each in chosen]


def test_only_costly_collectives_are_tried_and_at_their_sizes():
    assert tried(OPEN_MPI, allreduce=(0.5, 8), alltoall=(0.01, 8)) == [
        ("coll_tuned_allreduce_algorithm", ["ring"])
    ]
    assert tried(OPEN_MPI, allreduce=(0.2, 1 << 20), alltoall=(0.5, 1 << 20)) == [
        ("coll_tuned_alltoall_algorithm", ["pairwise"]),
        ("coll_tuned_allreduce_algorithm", ["ring", "rabenseifner"]),
    ]


def test_eager_limits_are_tried_near_the_messages_sizes():
    assert tried(OPEN_MPI, messages=(0.5, (8, 8 << 20))) == []
    assert tried(OPEN_MPI, messages=(0.01, (4096,))) == []
    assert tried(OPEN_MPI, messages=(0.5, (4096,))) == [("btl_sm_eager_limit", ["8192"])]
    assert tried(OPEN_MPI, 4, (0.5, (32768,))) == [("btl_tcp_eager_limit", ["16384"])]
    [larger] = choose(profile(OPEN_MPI, messages=(0.5, (40_000,))), None)
    assert assignments(larger.settings) == dict.fromkeys(
        ("btl_sm_eager_limit", "btl_sm_max_send_size"), "65536"
    )


def launch_variables(cvars):
    found = profile(cvars, allreduce=(0.5, 8))
    [chosen] = choose(found, None)
    return [environment(found, assignments([each])) for each in chosen.settings]


def test_each_library_gets_the_switches_that_its_algorithms_need():
    assert launch_variables(OPEN_MPI) == [
        {
            "OMPI_MCA_coll_tuned_use_dynamic_rules": "true",
            "OMPI_MCA_coll_tuned_allreduce_algorithm": "ring",
        }
    ]
    name, switch = "MPIR_CVAR_ALLREDUCE_INTRA_ALGORITHM", "MPIR_CVAR_ALLREDUCE_DEVICE_COLLECTIVE"
    mpich = catalog("MPICH", **{name: ["smp", "auto", "ring"], switch: "0"})
    assert launch_variables(mpich) == [{name: "auto", switch: "1"}, {name: "ring", switch: "0"}]
    intel = catalog("Intel MPI", MPIR_CVAR_USE_ALLREDUCE="")
    assert launch_variables(intel)[0] == {"MPIR_CVAR_USE_ALLREDUCE": "1"}
    intel["MPIR_CVAR_USE_ALLREDUCE"]["description"] += " @Alias:# I_MPI_ADJUST_ALLREDUCE @Default:#"
    assert launch_variables(intel) == [{"I_MPI_ADJUST_ALLREDUCE": n} for n in "123"]


@pytest.mark.parametrize(
    ("cvars", "said"),
    [
        ("btl_sm_eager_limit", "must name at least one"),
        ({}, "must name at least one"),
        ({"btl_sm_eager_limit": 4}, "must be a list"),
        ({"btl_sm_eager_limit": []}, "must be a list"),
        ({"btl_sm_eager_limit": [None]}, "must be a list"),
        (["btl_sm_eager_limit"], "give the values"),
        ({"btl_sm_eager": [1]}, "Did you mean btl_sm_eager_limit"),
    ],
)
def test_bad_names_and_values_are_explained(cvars, said):
    with pytest.raises(Error, match=said):
        choose(profile(OPEN_MPI), check_named(cvars))


def test_users_text_stays_text_and_a_damaged_tuning_is_ignored():
    odd = "<img src=x>\x1b"
    trials = [
        Trial("search", (f"{odd}={odd}",), True, odd, time_ns=5),
        Trial("search", (f"{odd}=2",), True, odd, failure=odd),
    ]
    state = TuningState(odd, 1, trials=trials, notes=[odd], verdict=odd, exports=odd)
    assert "<img" not in as_html(state) + as_html(state, is_running=True)
    assert "\x1b" not in as_text(state)
    assert TuningState.from_info(state.to_info()) == state
    assert TuningState.from_info({"tuning": {"trials": 3}}) is None
