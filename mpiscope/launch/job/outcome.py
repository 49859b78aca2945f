"""Run as a script: prints what `mpiscope run` says of a finished recording, as JSON."""

import logging
import sys
from pathlib import Path

import msgspec

from mpiscope._log import survive
from mpiscope.launch.fault_reporter import fault_texts
from mpiscope.protocol.hang_reports import Outcome
from mpiscope.recording.reader import Reader

if __name__ == "__main__":
    snapshot, faults = Reader(Path(sys.argv[1])).snapshot(), None
    with survive("looking for faults", Exception, level=logging.WARNING):
        faults = fault_texts(snapshot)
    hosts = dict(snapshot.table("ranks").select("rank", "host").rows())
    print(msgspec.json.encode(Outcome(hosts, faults)).decode())
