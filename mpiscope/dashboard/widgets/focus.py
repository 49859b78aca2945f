"""The ranks and lines that the reader has chosen, and the markup that offers and marks them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import msgspec
import polars as pl
from markupsafe import Markup

from mpiscope._wording import place_text, ranks_text
from mpiscope.analysis.diagnosis import title
from mpiscope.analysis.finding import Finding, Site
from mpiscope.analysis.query.selection import Selection
from mpiscope.analysis.timeline import at_lines
from mpiscope.dashboard.widgets.markup import Content, muted, site, tag
from mpiscope.dashboard.widgets.rank_text import parse_ranks, spell_ranks

_MOST_LINES = 32


class Pick(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one click chooses. A part that is None stays as it was."""

    # As `parse_ranks` reads them.
    ranks: str | None = None
    lines: tuple[Site, ...] | None = None
    finding: str | None = None


@dataclass(frozen=True)
class Focus:
    ranks: tuple[int, ...] = ()
    lines: tuple[Site, ...] = ()
    # The title of the finding that the ranks and lines came from.
    finding: str | None = None
    # False in a still, where a click would do nothing.
    offers: bool = False

    def after(self, pick: Pick, rank_count: int) -> "Focus":
        """Picking what is already chosen lets go of it."""
        ranks = self.ranks if pick.ranks is None else parse_ranks(pick.ranks, rank_count)
        lines = self.lines if pick.lines is None else pick.lines[:_MOST_LINES]
        if (ranks, lines) != (self.ranks, self.lines) or pick.finding not in (None, self.finding):
            return replace(self, ranks=ranks, lines=lines, finding=pick.finding)
        ranks, lines = ranks if pick.ranks is None else (), lines if pick.lines is None else ()
        return replace(self, ranks=ranks, lines=lines, finding=None)

    @property
    def whose(self) -> str:
        """The ranks that sums are over."""
        return ranks_text(self.ranks) if self.ranks else "all ranks"

    def rank(self, rank: int, label: Content = None) -> Markup:
        label = rank if label is None else label
        return self._offer(Pick(str(rank)), rank in self.ranks, label, name=f"rank {rank}")

    def mention(self, rank: int) -> Markup:
        """A rank in a row that is about something else, and so is not marked for it."""
        return tag("span", self.rank(rank, f"rank {rank}"), cls="aside")

    def group(self, ranks: Iterable[int], label: Content) -> Markup:
        members = tuple(sorted(ranks))
        chosen = bool(self.ranks) and set(self.ranks).issuperset(members)
        return self._offer(Pick(spell_ranks(members)), chosen, label)

    def place(self, file: str | None, line: int | None) -> Markup:
        where = tag("span", place_text(file, line), cls="muted", title=file)
        if not file:
            return where
        return self._offer(Pick(lines=(Site(file, line),)), (file, line) in self.lines, where)

    def site(self, file: str | None, line: int | None, code: str | None) -> Markup:
        return site(self.place(file, line), code)

    def found(self, finding: Finding, label: Markup) -> Markup:
        """Choosing a finding chooses its lines, and the ranks that cause it."""
        ranks = tuple(sorted(finding.culprits or finding.ranks))
        lines = finding.sites[:_MOST_LINES]
        chosen = (self.ranks, self.lines, self.finding) == (ranks, lines, title(finding))
        return self._offer(Pick(spell_ranks(ranks), lines, title(finding)), chosen, label)

    def first_rows(self, table: pl.DataFrame, count: int) -> pl.DataFrame:
        """The head of a table with `file` and `line`, which always has the chosen lines."""
        if not self.lines or table.height <= count:
            return table.head(count)
        return table.filter((pl.int_range(pl.len()) < count) | at_lines(self.lines)).head(2 * count)

    def missed(self, table: pl.DataFrame, why: str) -> Markup:
        """A remark on the chosen lines that a table lacks."""
        shown = table["file", "line"].rows()
        absent = [place_text(*line) for line in self.lines if line not in shown]
        return muted(f"Not here: {'; '.join(absent)}. {why}", "p") if absent else Markup()

    def chips(self) -> Markup:
        """What is chosen, each part with its own way out."""
        parts = {}
        if self.finding is not None:
            parts[self.finding] = Pick("", ())
        if self.ranks:
            parts[ranks_text(self.ranks)] = Pick(ranks="")
        if self.lines:
            one = len(self.lines) == 1
            parts[place_text(*self.lines[0]) if one else f"{len(self.lines)} lines"] = Pick(
                lines=()
            )
        if not self.offers:
            return Markup().join(tag("span", label, cls="chip accent") for label in parts)
        return Markup().join(
            tag("button", tag("span", label), cls="chip chosen", title=f"Clear {label}",
                aria_label=f"Clear {label}", **picking(pick))
            for label, pick in parts.items()
        )  # fmt: skip

    def _offer(self, pick: Pick, chosen: bool, label: Content, name: str | None = None) -> Markup:
        if not self.offers:
            return tag("span", label, cls="pick on" if chosen else "pick")
        return tag(
            "button", label, cls="pick on" if chosen else "pick", aria_label=name,
            aria_pressed=str(chosen).lower(), **picking(pick),
        )  # fmt: skip


def picking(pick: Pick) -> dict[str, str]:
    """The attributes of an element whose click makes `pick`."""
    return {"data_action": "pick", "data_pick": msgspec.json.encode(pick).decode()}


def of_all_ranks(selection: Selection) -> Selection:
    return replace(selection, ranks=None)
