"""Run as a script: prints each rank of a recording with its host, as JSON."""

import json
import sys
from pathlib import Path

from mpiscope.recording.reader import Reader

if __name__ == "__main__":
    ranks = Reader(Path(sys.argv[1])).snapshot().table("ranks")
    print(json.dumps(ranks.select("rank", "host").rows()))
