"""Questions that read a whole stream of 10 million calls: `messages()` and `mpiscope report`.

The calls are those of 4 simulated ranks at 10,000 a second, put through the hub's writer.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import simulated
from measuring import print_heading, print_row

JOB, SECONDS = simulated.Job(4, 1667, 10**9), 250
# It runs in a process of its own, whose peak owes nothing to earlier work.
_MESSAGES = """
import json, os, sys, mpiscope
from viewer import peak_mib
run = mpiscope.open(sys.argv[1])
before_mib = peak_mib(os.getpid())
table = run.messages()
print(json.dumps([peak_mib(os.getpid()) - before_mib, table.estimated_size("mb"), table.height]))
"""


def run_python(*arguments):
    """What it printed as JSON, and its CPU time."""

    def used_s():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before_s = used_s()
    printed = subprocess.check_output([sys.executable, *arguments], cwd=Path(__file__).parent)
    return json.loads(printed), used_s() - before_s


def main(recording=None):
    """A `recording` that exists is used again."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(recording or Path(scratch, "run")).absolute()
        if not path.exists():
            simulated.record(path, JOB, SECONDS)
        (added_mib, result_mib, count), messages_s = run_python("-c", _MESSAGES, path)
        report, report_s = run_python("-m", "mpiscope", "report", "--json", path)
    calls = SECONDS * JOB.calls_a_round
    assert count == calls // 3
    assert sum(site["calls"] for site in report["call_sites"]) == calls
    assert report["waits"]
    print_heading("Questions about 10 million simulated calls")
    ratio = added_mib / result_mib
    measure = f"messages(): peak memory over its {result_mib:.0f} MiB"
    print_row(measure, f"{ratio:.1f}", "", "4", ratio <= 4)
    print_row("  seconds of CPU", f"{messages_s:.1f}")
    print_row("mpiscope report: seconds of CPU", f"{report_s:.1f}", "", "4.1", report_s <= 4.1)


if __name__ == "__main__":
    main(*sys.argv[1:])
