"""How commands take the directory of a job script's recordings."""

import json
import shlex
from pathlib import Path

from mpiscope._wording import count_text, printable, shortened
from mpiscope.recording import steps

_LONGEST_COMMAND = 200


def only_step(directory: Path) -> Path:
    """The recording of a script that made one launch. Any other directory stays as it is."""
    found = steps.recordings_in(directory)
    return found[0] if len(found) == 1 else directory


def only_recording(directory: Path, verb: str, as_json: bool = False) -> Path | None:
    """As `only_step`, but it lists several steps and then gives None."""
    if len(found := steps.recordings_in(directory)) < 2:
        return only_step(directory)
    from mpiscope.analysis import run_summary
    from mpiscope.recording.reader import Reader

    listed = []
    for path in found:
        snapshot = Reader(path.absolute()).snapshot()
        command, summary = snapshot.info.get("command", []), run_summary.one_line(snapshot)
        listed.append({"path": str(path), "command": command, "summary": summary})
    if as_json:
        print(json.dumps({"steps": listed}, indent=2))
        return None
    print(printable(f"{directory} holds {count_text(len(found), 'step')}."))
    for step in listed:
        command = shortened(shlex.join(step["command"]), _LONGEST_COMMAND)
        opening = f"mpiscope {verb} {shlex.quote(step['path'])}"
        print(printable(f"\n{opening}\n  {command}\n  {step['summary']}"))
    return None
