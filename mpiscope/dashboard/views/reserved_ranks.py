"""The box that shows a run's reserved ranks, in the views of tools and of sessions."""

from dataclasses import dataclass

from markupsafe import Markup

from mpiscope._wording import count_text, ranks_text
from mpiscope.analysis.query import activity
from mpiscope.dashboard.widgets.markup import chip, muted, tag
from mpiscope.recording.snapshot import Snapshot


@dataclass(frozen=True)
class ReservedRanks:
    # As ranks of the launch, in which they follow the program's.
    ranks: range
    tool: str | None


def read(snapshot: Snapshot) -> ReservedRanks:
    first = snapshot.info.get("size") or 0
    serving = activity.latest_generation(snapshot.table("stacks")).filter("serves")["tool"]
    return ReservedRanks(
        range(first, first + snapshot.info.get("reserved", 0)), next(iter(serving), None)
    )


def draw(reserved: ReservedRanks) -> Markup:
    """Empty if the run reserves none."""
    ranks = reserved.ranks
    if not ranks:
        return Markup()
    header = tag("header", tag("b", count_text(len(ranks), "reserved rank")), chip("not recorded"))
    details = {
        "Launch": f"{ranks_text(ranks)} of {ranks.stop} processes",
        "Serving": f"{reserved.tool}, through tool_comm"
        if reserved.tool
        else "no tool in the stack",
        "Hidden from": f"MPI_COMM_WORLD and mpi://WORLD, which have size {ranks.start}",
    }
    listed = (muted(term, "dt") + tag("dd", detail) for term, detail in details.items())
    return tag("div", header, tag("dl", *listed), cls="layer reserved")
