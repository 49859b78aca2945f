"""Creating a recording with its collector, and removing both when a launch fails."""

import numbers
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mpiscope._errors import Error
from mpiscope._log import survive
from mpiscope.collect.client.collector import DEFAULT_SAMPLE_RATE, Collector
from mpiscope.probe.layout import MAX_SAMPLE_RATE
from mpiscope.recording import directory

DEFAULT_BUDGET = "2GiB"


class NewRecording:
    """Claims the directory `path`, unless it `is_claimed`, and starts its `collector`."""

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        budget: int | str,
        size: int | None,
        info: Mapping[str, Any],
        hub_address: str | None = None,
        spans_nodes: bool = False,
        sample_rate: int = DEFAULT_SAMPLE_RATE,
        check: bool = False,
        is_claimed: bool = False,
    ) -> None:
        if not isinstance(check, bool):
            raise Error(f"check must be True or False, not {check!r:.80}.")
        budget_bytes, rate = parse_budget(budget), parse_sample_rate(sample_rate)
        wanted = None if path is None else Path(path).expanduser().absolute()
        self._existed = wanted is not None and wanted.exists()
        self.path = wanted if is_claimed and wanted else directory.create(wanted).absolute()
        try:
            self.collector = Collector(
                self.path, dict(info), size, budget_bytes, hub_address, spans_nodes, rate, check
            )
        except BaseException:
            self._remove()
            raise

    def discard(self) -> None:
        """Ends the collector, and leaves the disk as it was before."""
        try:
            self.collector.close()
        finally:
            self._remove()

    def _remove(self) -> None:
        directory.remove_files(self.path)
        # A directory that the user made stays, and so does one that holds anything else by now.
        if not self._existed:
            with survive(f"removing {self.path}", OSError):
                self.path.rmdir()


def parse_budget(budget: int | str) -> int:
    """Bytes, from a number or from text such as "500MB" or "2GiB"."""
    text = str(budget).strip().lower()
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text)
    if match is not None:
        number, prefix, binary = match.groups()
        unit: int = (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
        if (size := int(float(number) * unit)) > 0:
            return size
    raise Error(f"The budget must be a size above zero, such as 500MB or 2GiB, not {budget!r:.80}.")


def parse_sample_rate(rate: float) -> int:
    is_number = isinstance(rate, numbers.Real) and not isinstance(rate, bool)
    if is_number and rate in range(MAX_SAMPLE_RATE + 1):
        return int(rate)
    raise Error(
        f"The sample rate must be a whole number of samples a second, from 1 to {MAX_SAMPLE_RATE}, "
        f"or 0 for no sampling, not {rate!r:.80}."
    )


def launch_info(
    command: Sequence[str],
    tools: Sequence[str],
    cvars: Mapping[str, object] | None,
    reserved: int = 0,
) -> dict[str, Any]:
    """What `info()` says about how a run was started."""
    return {
        "command": list(map(_as_text, command)),
        "tools": list(map(_as_text, tools)),
        "cvars": {name: _as_text(value) for name, value in (cvars or {}).items()},
        "reserved": reserved,
    }


def _as_text(word: object) -> str:
    r"""A command line may hold bytes that are not UTF-8, which JSON cannot. They read as \xe9."""
    return os.fsencode(str(word)).decode(errors="backslashreplace")
