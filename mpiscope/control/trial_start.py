"""Finds out whether MPI starts with a cvar's value. MPI_T accepts values that a launch refuses."""

import socket

from mpiscope.analysis.query import activity
from mpiscope.collect.client.hub_client import HubClient
from mpiscope.launch.mpi.variables import starts_alone
from mpiscope.protocol.commands import CvarPlan
from mpiscope.recording.snapshot import Snapshot


def try_value(hub: HubClient, snapshot: Snapshot, name: str, plan: CvarPlan) -> tuple[str, ...]:
    """Keeps `refused_cvars` in the recording's info up to date. Returns a warning if refused."""
    assert plan.variable is not None
    # A value may name a network that only the ranks' nodes have.
    if socket.gethostname() not in activity.current_ranks(snapshot)["host"]:
        return ()
    library = snapshot.info.get("mpi_library")
    base = {"MPI4PY_LIBMPI": library} if library else {}
    is_refused = not starts_alone(base | {plan.variable: plan.value}) and starts_alone(base)
    refused = snapshot.info.get("refused_cvars") or {}
    if is_refused != (plan.value in refused.get(name, ())):
        values = sorted({*refused.get(name, ())} ^ {plan.value})
        hub.update_info({"refused_cvars": {**refused, name: values}})
    warning = (
        f"MPI does not start with {name}={plan.value}, so restart() and the exported lines leave "
        "it out. catalog() describes the values that it takes."
    )
    return (warning,) if is_refused else ()
