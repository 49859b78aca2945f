"""What several views need to know about a run's ranks and its MPI library."""

import re

from mpiscope.recording.snapshot import Snapshot


def is_compiled(snapshot: Snapshot) -> bool:
    """Whether ranks have reported, and none of them runs mpiscope's Python agent."""
    ranks = snapshot.table("ranks")
    return not ranks["agent"].any() and bool((ranks["state"] != "starting").any())


def has_engines(snapshot: Snapshot) -> bool:
    """Whether the ranks run cells. Only those are ever idle."""
    return bool((snapshot.summary("activity")["idle_ns"] > 0).any())


def library_name(snapshot: Snapshot) -> str:
    """The MPI's name and version, from the start of its MPI_Get_library_version."""
    first = str(snapshot.info.get("mpi") or "").partition("\n")[0].partition(",")[0]
    return " ".join(re.sub(r"^MPI VERSION\s*:|\b[Vv]ersion\b\s*:?", "", first).split())


def why_no_mpit_data(snapshot: Snapshot) -> str:
    """Tells the user why no cvar, pvar, event or pset has been recorded."""
    ranks = snapshot.table("ranks")
    if ranks.is_empty():
        return "No rank has reported yet." if snapshot.live else "No rank reported."
    if is_compiled(snapshot) and not snapshot.live and ranks["ready_ns"].is_null().all():
        return "MPI never came up, or the mpiscope that recorded this could read it only in Python."
    if snapshot.live:
        return "This is read once the program has initialized MPI, and none has been read yet."
    return "The run ended before this could be read from the library."
