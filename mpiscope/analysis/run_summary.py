"""What Overview and the reports open with: efficiency, memory, and what would save most time."""

import signal
from dataclasses import dataclass

import polars as pl

from mpiscope._wording import bytes_text, capitalized, count_text, duration_text, ranks_text
from mpiscope.analysis.compute.efficiency import Efficiency, measure
from mpiscope.analysis.query import activity, incomplete
from mpiscope.analysis.query.memory import MemoryUse, memory_use
from mpiscope.analysis.query.selection import EVERYTHING, Selection
from mpiscope.analysis.savings import Saving, savings
from mpiscope.recording.snapshot import Snapshot

# What POP takes as acceptable.
GOOD_EFFICIENCY = 0.8
FACTORS = {
    "parallel": "parallel efficiency",
    "load_balance": "load balance",
    "serialization": "serialization",
    "transfer": "transfer",
}
NO_SAVING = "No line that is known takes 2% of the time."
_CAUSES = {
    "load_balance": "some ranks have more work than others",
    "serialization": "ranks take turns and wait for each other",
    "transfer": "MPI itself takes the time",
}


@dataclass(frozen=True)
class RunSummary:
    now_ns: int
    savings: list[Saving]
    efficiency: Efficiency
    memory: MemoryUse
    gaps: tuple[str, ...]


def summarize(
    snapshot: Snapshot, selection: Selection = EVERYTHING, for_view: bool = False
) -> RunSummary:
    best, gaps = savings(snapshot, selection, for_view)
    found, used = measure(snapshot, selection, for_view), memory_use(snapshot, selection)
    # Where a part has nothing to show at all, its own text says why.
    gaps += (found.gaps if found.runtime_ns != 0 else ()) + (used.gaps if len(used.ranks) else ())
    return RunSummary(snapshot.now_ns, best, found, used, tuple(dict.fromkeys(gaps)))


def efficiency_text(found: Efficiency) -> str:
    sentences = []
    if found.runtime_ns == 0:
        sentences.append("No rank has worked in this part of the run.")
    elif found.parallel is None or found.runtime_ns is None:
        sentences.append("Records that it needs were lost.")
    else:
        words = (
            f"The mean rank computes for {found.parallel:.0%} of {duration_text(found.runtime_ns)}"
        )
        factors = {name: getattr(found, name) for name in _CAUSES}
        if found.parallel < GOOD_EFFICIENCY and None not in factors.values():
            words += f", above all because {_CAUSES[min(factors, key=factors.__getitem__)]}"
        sentences.append(f"{words}.")
    if found.start_up_ns is not None:
        sentences.append(f"Start-up took {duration_text(found.start_up_ns)}, and is left out.")
    return " ".join(filter(None, [*sentences, found.estimate]))


def memory_text(used: MemoryUse) -> str:
    if used.ranks.is_empty():
        return " ".join(used.gaps) or "No sample of memory lies in this part of the run."
    largest = used.ranks.sort("peak_bytes", -pl.col("rank")).row(-1, named=True)
    text = f"Rank {largest['rank']} held the most, {bytes_text(largest['peak_bytes'])}."
    if (fullest := fullest_limit(used)) is not None:
        used_bytes, limit_bytes, what = fullest
        text += f" At most {bytes_text(used_bytes)} of {what} {bytes_text(limit_bytes)} was in use."
    return text


def fullest_limit(used: MemoryUse) -> tuple[int, int, str] | None:
    """The most that was used under the limit that came nearest, that limit, and whose it is."""
    known = used.ranks.drop_nulls("used_bytes").filter(pl.col("limit_bytes") > 0)
    if known.is_empty():
        return None
    row = known.sort(pl.col("used_bytes") / pl.col("limit_bytes")).row(-1, named=True)
    whose = "a" if used.ranks["host"].n_unique() > 1 else "the"
    what = "node's" if row["cgroup"] is None else "cgroup's"
    return row["used_bytes"], row["limit_bytes"], f"{whose} {what}"


def one_line(snapshot: Snapshot) -> str:
    """The job's size, length and end."""
    ranks = count_text(activity.rank_count(snapshot), "rank")
    return f"{ranks}, {duration_text(snapshot.now_ns)}. {ending_text(snapshot)}"


def ending_text(snapshot: Snapshot) -> str:
    """How the job ended, or that it has not."""
    if snapshot.live:
        return "The run is still going."
    if cut_off := incomplete.never_closed(snapshot) or incomplete.left_running(snapshot):
        return cut_off[0]
    match snapshot.info.get("exit_status"):
        case None:
            sentences = ["The recording was closed."]
        case int(status) if -status in set(signal.Signals):
            sentences = [f"The job was ended by {signal.Signals(-status).name}."]
        case status if snapshot.info.get("stopped"):
            sentences = [f"The job was told to stop, and ended with exit status {status}."]
        case status:
            sentences = [f"The job ended with exit status {status}."]
    ranks = activity.latest_generation(snapshot.table("ranks")).sort("rank")
    if (failed := ranks.drop_nulls("error")).height:
        # The further lines of MPICH's errors hold addresses, which differ among ranks.
        errors = failed["error"].str.split("\n").list.first().str.strip_suffix(", error stack:")
        alike = failed.filter(errors == errors[0])["rank"]
        sentences.append(f"{capitalized(ranks_text(alike))} raised {errors[0]}.")
    if (dead := ranks.filter(state="dead")).height:
        sentences.append(f"{capitalized(ranks_text(dead['rank']))} ended without finishing MPI.")
    return " ".join(sentences)
