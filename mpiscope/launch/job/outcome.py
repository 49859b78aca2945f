"""Run as a script: prints what `mpiscope run` says of a finished recording, as JSON."""

import logging
import sys
from pathlib import Path

import msgspec

from mpiscope._log import survive
from mpiscope._wording import printable
from mpiscope.analysis import run_summary
from mpiscope.launch.fault_reporter import fault_texts
from mpiscope.protocol.hang_reports import Outcome
from mpiscope.recording.reader import Reader
from mpiscope.recording.snapshot import Snapshot


def summary_lines(snapshot: Snapshot) -> list[str]:
    """Worked out as for a view, so that the job's end does not wait for a long recording."""
    found = run_summary.summarize(snapshot, for_view=True)
    lines = [
        run_summary.one_line(snapshot),
        f"{run_summary.efficiency_text(found.efficiency)} {run_summary.memory_text(found.memory)}",
        *(f"Would save most time, {each.share:.0%}: {each.message}" for each in found.savings[:1]),
        *(f"Incomplete: {gap}" for gap in found.gaps[:1]),
    ]
    return list(map(printable, lines))


if __name__ == "__main__":
    snapshot, faults = Reader(Path(sys.argv[1])).snapshot(), None
    with survive("looking for faults", Exception, level=logging.WARNING):
        faults = fault_texts(snapshot)
    hosts = dict(snapshot.table("ranks").select("rank", "host").rows())
    summary = []
    if hosts and "--summary" in sys.argv[2:]:
        with survive("summing up the run", Exception, level=logging.WARNING):
            summary = summary_lines(snapshot)
    print(msgspec.json.encode(Outcome(hosts, faults, summary)).decode())
