"""A run's report as text for a terminal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mpiscope._wording import (
    bytes_text,
    capitalized,
    count_text,
    distinct_names,
    duration_text,
    place_text,
    printable,
    ranks_text,
    shortened,
)
from mpiscope.analysis import tuning
from mpiscope.analysis.comparison import side_shown
from mpiscope.analysis.compute import scaling_tables
from mpiscope.analysis.run_summary import FACTORS, NO_SAVING
from mpiscope.protocol.tuning import TuningState

_PIPED_WIDTH = 120
_MOST_HOTSPOTS = 10
# A table that is too wide is cut at the ends of its cells, which is where line numbers are.
_LONGEST_PLACE = 33


def print_report(report: dict[str, Any]) -> None:
    console = _console()

    def say(text: str, style: str | None = None) -> None:
        console.print(printable(text), style=style, soft_wrap=True)

    def section(heading: str, columns: str, rows: Sequence[Iterable[str]], empty: str) -> None:
        say(f"\n{heading}", "bold")
        console.print(_table(columns, rows) if rows else empty)

    mpi = " ".join(str(report["info"].get("mpi") or "no MPI seen").splitlines()[0].split())
    lasted = duration_text(report["duration_ns"])
    say(f"{report['path']}: {count_text(report['ranks'], 'rank')}, {lasted}, {mpi}")
    say(report["ending"])
    for gap in report["incomplete"]:
        say(f"Incomplete: {gap}", "yellow")
    if (tuned := TuningState.from_info(report["info"])) is not None:
        say("\nTuning", "bold")
        say(tuning.as_text(tuned))
    say("\nEfficiency", "bold")
    known = {name: report["efficiency"][name] for name in FACTORS}
    if figures := [f"{FACTORS[name]} {v:.0%}" for name, v in known.items() if v is not None]:
        say(f"{capitalized(', '.join(figures))}.")
    say(report["efficiency"]["text"])
    say("\nMemory", "bold")
    say(report["memory"]["text"])
    say("\nWhat would save most time", "bold")
    for number, saving in enumerate(report["savings"], 1):
        say(f"{number}. {saving['share']:.0%}: {saving['message']}")
        if saving["code"]:
            say(f"     {saving['code']}", "dim")
    if not report["savings"]:
        say(NO_SAVING)
    say("\nFindings", "bold")
    for finding in report["findings"]:
        say(
            f"{finding['title']}. {finding['text']}",
            "red" if finding["severity"] == "error" else None,
        )
    if not report["findings"]:
        say("None.")
    top = report["by_method"]
    names = distinct_names(
        row["file"] for row in (*report["hotspots"], *top["call_sites"], *top["waits"])
    )
    columns = "Line|Function|>Mean|>Most|On|>Samples|Code"
    hot = [_hotspot(row, names) for row in report["hotspots"][:_MOST_HOTSPOTS]]
    section("Outside MPI, by rank", columns, hot, "None.")
    sites = [_site(row, names) for row in top["call_sites"]]
    section("Top call sites, all ranks", "Line|Call|>Time|>MPI calls|>Bytes|Code", sites, "None.")
    no_waits = "None found in what is complete." if report["incomplete"] else "None."
    waits = [_wait(row, names) for row in top["waits"]]
    section("Waits, all ranks", "Line|Call|Kind|>Lost|Waiting|Chief cause|Code", waits, no_waits)
    if regions := [_region(row) for row in report["regions"]]:
        section("Regions", "Region|>Runs a rank|>Mean|>Longest|>In MPI", regions, "")
    losses = [_loss(row) for row in report["losses"]]
    section("Losses", "Stage|What|>Count|Where", losses, "Nothing was dropped.")
    if against := report.get("against"):
        columns = "Line|>Before|>After|>Compute|>Waiting|>Other MPI|Code"
        for side in ("before_file", "file"):
            names |= distinct_names(row[side] for row in against["lines"])
        lines = [_difference(row, names) for row in against["lines"]]
        section(f"Against {against['path']}, the mean rank", columns, lines, "No calls.")
        for change in against["changes"] or ["MPI, cvars, tools and placement are the same."]:
            say(change)


def print_scaling(report: dict[str, Any]) -> None:
    console = _console()
    sections = {
        scaling_tables.title(report): scaling_tables.runs_table(report),
        "\nLines that stop scaling": scaling_tables.lines_table(report),
    }
    for heading, table in sections.items():
        console.print(heading, style="bold")
        if table.rows:
            console.print(_table("|".join(table.headings), table.rows))
        console.print(table.note)
    for gap in report["incomplete"]:
        console.print(printable(f"Incomplete: {gap}"), style="yellow", soft_wrap=True)


def _console() -> Console:
    # The recording's text is never taken for markup.
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    return console


def _table(columns: str, rows: Iterable[Iterable[str]]) -> Table:
    """`columns` are headings with | between them, and > before those of numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in columns.split("|"):
        justify: Any = "right" if name.startswith(">") else "left"
        table.add_column(name.removeprefix(">"), justify=justify, no_wrap=name != "Code")
    for row in rows:
        table.add_row(*(Text(printable(cell), no_wrap=True, overflow="ellipsis") for cell in row))
    return table


def _place(file: str | None, line: int | None, names: Mapping[str, str]) -> str:
    return shortened(place_text(file, line, names), _LONGEST_PLACE) if file else "(no line)"


def _hotspot(row: dict[str, Any], names: Mapping[str, str]) -> list[str]:
    function = "" if row["function"] in (None, "<module>") else row["function"]
    inside = f"[{row['inside']}]" if row["inside"] else None
    return [
        _place(row["file"], row["line"], names),
        shortened(function, _LONGEST_PLACE) + ("" if row["main"] else " (other threads)"),
        duration_text(row["mean_ns"]),
        duration_text(row["most_ns"]),
        f"rank {row['most_rank']}",
        f"{row['samples']:,}",
        " ".join(filter(None, [row["code"], inside])),
    ]


def _region(row: dict[str, Any]) -> list[str]:
    unfinished = row["open_ns"] is not None or row["unfinished_ns"] is not None
    return [
        shortened(row["name"], 2 * _LONGEST_PLACE) + " (unfinished)" * unfinished,
        f"{row['runs']:,}",
        *(
            "" if row[name] is None else duration_text(row[name])
            for name in ("mean_ns", "longest_ns")
        ),
        "" if row["mpi_share"] is None else f"{row['mpi_share']:.0%}",
    ]


def _site(row: dict[str, Any], names: Mapping[str, str]) -> list[str]:
    return [
        _place(row["file"], row["line"], names),
        row["call"] or "",
        duration_text(row["total_ns"]),
        f"{row['calls']:,}",
        bytes_text(row["bytes"]),
        row["code"] or "",
    ]


def _wait(row: dict[str, Any], names: Mapping[str, str]) -> list[str]:
    return [
        _place(row["file"], row["line"], names),
        row["call"] or "",
        "\n".join(row["kinds"]),
        duration_text(row["wait_ns"]),
        ranks_text(row["ranks"]),
        f"rank {row['caused_by']} ({row['share']:.0%})",
        row["code"] or "",
    ]


def _loss(row: dict[str, Any]) -> list[str]:
    where = ranks_text(row["ranks"]) if row["ranks"] else ""
    return [row["stage"], row["name"], f"{row['count']:,}", where]


def _difference(row: dict[str, Any], names: Mapping[str, str]) -> list[str]:
    side, remark = side_shown(row)
    place = _place(row[f"{side}file"], row[f"{side}line"], names) + (remark and f" ({remark})")
    parts = (row[name] for name in ("compute_ns", "wait_ns", "other_mpi_ns"))
    signed = [("+" if ns > 0 else "") + duration_text(ns) for ns in parts]
    before, after = duration_text(row["before_ns"]), duration_text(row["after_ns"])
    return [place, before, after, *signed, row["code"] or ""]
