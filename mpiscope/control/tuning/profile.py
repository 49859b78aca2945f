"""What the tuner learns from a first run: where MPI's time goes, and how the library is set."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from mpiscope.analysis.mpit import settings
from mpiscope.analysis.query import activity, totals
from mpiscope.analysis.query.selection import BoundSelection, Selection
from mpiscope.mpit._vendors import VENDORS
from mpiscope.recording import Row
from mpiscope.recording.snapshot import Snapshot

_POINT_TO_POINT = ("send", "receive", "completion")
# A size counts if it has this share of the messages, or of their bytes.
_COMMON = 0.2


class Traffic(NamedTuple):
    """Some of the program's calls."""

    # Of the ranks' time.
    share: float
    # Their usual sizes in bytes.
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class Profile:
    ranks: int
    hosts: int
    # By a name such as "allreduce" or "ibcast".
    collectives: Mapping[str, Traffic]
    messages: Traffic
    # The catalog's rows of cvars by name, each with its `value`: None if unknown or not uniform.
    cvars: Mapping[str, Row]
    # The cvars that the user has set.
    given: Mapping[str, str] = field(default_factory=dict)

    @property
    def vendor(self) -> str | None:
        return next((p for row in self.cvars.values() if (p := row["provider"]) in VENDORS), None)

    def value(self, name: str) -> str | None:
        return self.cvars[name]["value"] if name in self.cvars else None


def read_profile(snapshot: Snapshot, selection: Selection, time_s: float) -> Profile:
    """Of a selection that lasted `time_s`."""
    ranks = activity.current_ranks(snapshot)
    calls = totals.profile(snapshot, selection).table.drop_nulls("total_ns")
    calls = calls.with_columns(
        name=pl.col("function").str.to_lowercase().str.replace_all(r"^mpi_|_c$", ""),
        share=pl.col("total_ns") / (max(time_s, 1e-9) * 1e9 * ranks.height),
        size=pl.max_horizontal("sent_bytes", "received_bytes") // pl.col("calls"),
    )
    # A nonblocking collective takes its time in whichever call completes it.
    completing = float(calls.filter(family="completion")["share"].sum())
    by_name = calls.filter(family="collective").group_by("name").agg(pl.sum("share"), "size")
    collectives = {
        name: Traffic(share + completing * name.startswith("i"), tuple(sorted(set(sizes))))
        for name, share, sizes in by_name.rows()
    }
    sent = totals.send_totals(snapshot, BoundSelection(snapshot, selection)).table
    messages, size = pl.col("messages"), pl.col("bytes")
    common = (
        sent.group_by("size_class")
        .agg(messages.sum(), size.sum())
        .filter(
            messages > 0, (messages >= _COMMON * messages.sum()) | (size >= _COMMON * size.sum())
        )
    )
    in_messages = float(calls.filter(pl.col("family").is_in(_POINT_TO_POINT))["share"].sum())
    traffic = Traffic(in_messages, tuple(sorted(common["bytes"] // common["messages"])))
    given = settings.set_by_user(snapshot).filter(everywhere=True, refused=False)
    return Profile(
        ranks.height, ranks["host"].n_unique(), collectives, traffic, _cvars(snapshot),
        dict(given["name", "value"].rows()),
    )  # fmt: skip


def _cvars(snapshot: Snapshot) -> dict[str, Row]:
    uniform = settings.present_values(snapshot).unique("name", keep="none")
    values = dict(uniform["name", "value"].rows())
    rows = snapshot.table("catalog").filter(~settings.is_removed(snapshot), kind="cvar").to_dicts()
    return {row["name"]: {**row, "value": values.get(row["name"])} for row in rows}
