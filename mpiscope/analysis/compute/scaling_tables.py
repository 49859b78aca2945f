"""A scaling study's tables in words, which the terminal and the page both show."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mpiscope._wording import distinct_names, duration_text, place_text, shortened

_RATIOS = {
    "global": "Global",
    "computation": "Computation",
    "parallel": "Parallel",
    "load_balance": "Load balance",
    "communication": "Communication",
    "serialization": "Serialization",
    "transfer": "Transfer",
}
_LONGEST_NAME = 33


class TextTable(NamedTuple):
    # Those of numbers begin with ">".
    headings: list[str]
    rows: list[list[str]]
    note: str


def title(report: Mapping[str, Any]) -> str:
    least, most = (report["runs"][end]["ranks"] for end in (0, -1))
    return f"{report['scaling'].capitalize()} scaling from {least:,} to {most:,} ranks"


def runs_table(report: Mapping[str, Any]) -> TextTable:
    """A column for each run, with each metric above the ones whose product it is."""
    runs = report["runs"]
    names = distinct_names(run["path"] for run in runs)

    def row(label: str, column: str, text: Any) -> list[str]:
        return [label, *("unknown" if run[column] is None else text(run[column]) for run in runs)]

    speedup = "Scaled speedup" if report["scaling"] == "weak" else "Speedup"
    rows = [
        row("Recording", "path", lambda p: shortened(names.get(p) or Path(p).name, _LONGEST_NAME)),
        row("Start-up", "start_up_ns", duration_text),
        row("Runtime", "runtime_ns", duration_text),
        row(speedup, "speedup", "{:.2f}".format),
        *(row(label, name, "{:.0%}".format) for name, label in _RATIOS.items()),
    ]
    note = (
        "Runtime leaves out start-up. Global efficiency is computation times parallel, parallel is "
        "load balance times communication, and communication is serialization times transfer."
    )
    return TextTable(["Ranks", *_run_headings(report)], rows, note)


def lines_table(report: Mapping[str, Any]) -> TextTable:
    names = distinct_names(line["file"] for line in report["lines"])
    rows = [
        [
            shortened(place_text(line["file"], line["line"], names), _LONGEST_NAME)
            if line["file"]
            else "(no line)",
            line["mpi_function"] or "compute",
            *map(duration_text, (*line["times_ns"], line["ideal_ns"], line["lost_ns"])),
            line["code"] or line["function"] or "",
        ]
        for line in report["lines"]
    ]
    note = (
        "Each line's time by number of ranks, on the rank that spent the most there. Ideal is what "
        "the largest run would take if the line scaled perfectly, and Lost is the excess."
    )
    none = "No line of the largest run exceeds its ideal time by 1% of the runtime."
    headings = ["Line", "In", *_run_headings(report), ">Ideal", ">Lost", "Code"]
    return TextTable(headings, rows, note if rows else none)


def _run_headings(report: Mapping[str, Any]) -> list[str]:
    """The numbers of ranks. A repeated one reads as in: 4 (2)."""
    counts = [run["ranks"] for run in report["runs"]]
    turns = (counts[: index + 1].count(count) for index, count in enumerate(counts))
    return [
        f">{count:,}" + (f" ({turn})" if turn > 1 else "")
        for count, turn in zip(counts, turns, strict=True)
    ]
