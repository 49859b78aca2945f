"""Totals over one run of a region, where records were lost: exact if they can be, else flagged."""

import pytest

from mpiscope.analysis.query.selection import Selection
from mpiscope.analysis.query.totals import comm_matrix
from mpiscope.recording.codes import Flag, Op

from .jobs import Job

# Rank 0 sends 8 bytes at these times: two messages in the region's first run, three in its second.
SENT_NS = (10, 20, 110, 120, 130)


@pytest.mark.parametrize(
    ("lost_ns", "messages", "warns"),
    [((), 3, False), ((20,), 3, False), ((120,), 3, False), ((20, 120), 2, True)],
)
def test_a_run_is_exact_unless_records_were_lost_on_both_sides_of_its_edge(
    lost_ns, messages, warns
):
    job = Job(2)
    rank, route = job[0], {"thread": 0, "peer": 1, "context": 1}
    rank.add("contexts", context=1, name="step")
    for index in range(2):
        rank.add("regions", name="step", index=index, start_ns=100 * index, end_ns=100 * index + 50)
    rank.add("traffic", **route, size_class=4, after_ns=0, last_ns=130, messages=5, bytes=40)
    for seq, time_ns in enumerate(SENT_NS):
        span = {"start_ns": time_ns, "end_ns": time_ns + 1}
        if time_ns in lost_ns:
            rank.add("drops", thread=0, stage="ring", name="calls", count=1, **span)
        else:
            call = {"op": int(Op.SEND), "flags": int(Flag.POSTS), "sent_bytes": 8, "outside_ns": 0}
            rank.add("records", **route, **span, **call, function=1, seq=seq, repeats=1)
    with job.snapshot() as snapshot:
        result = comm_matrix(snapshot, Selection(region=("step", 1)))
    assert result.table.select("messages", "bytes").rows() == [(messages, 8 * messages)]
    assert ["lost at an edge of the span" in gap for gap in result.gaps] == [True] * warns
