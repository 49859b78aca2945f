"""Telling files of one name apart in a finding's message."""

import re
from collections import Counter
from dataclasses import replace

from mpiscope._wording import place_text
from mpiscope.analysis.finding import Finding
from mpiscope.analysis.query.names import file_names
from mpiscope.recording.snapshot import Snapshot


def with_folders(snapshot: Snapshot, finding: Finding) -> Finding:
    """The finding, with folders before each file whose name another of the run's files has."""
    names = file_names(snapshot)
    alike = Counter(place_text(*site) for site in finding.sites)
    # Where two of its sites read the same, the message does not say which it means.
    fuller = {
        place_text(*site): place_text(*site, names)
        for site in finding.sites
        if site.file in names and alike[place_text(*site)] == 1
    }
    if not fuller:
        return finding
    place = re.compile(rf"(?<![^\s(])(?:{'|'.join(map(re.escape, fuller))})\b")
    return replace(finding, message=place.sub(lambda found: fuller[found[0]], finding.message))
