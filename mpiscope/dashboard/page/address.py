"""What a page's user has chosen, as the query of its address, so that a reload keeps it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from urllib.parse import urlencode

from mpiscope.analysis.finding import Site
from mpiscope.analysis.query.selection import EVERYTHING, Selection
from mpiscope.dashboard.page.filter import FilterValue
from mpiscope.dashboard.views import VIEWS
from mpiscope.dashboard.widgets import units

_SECONDS = re.compile(r"[0-9]{1,9}(\.[0-9]{1,9})?")
_LINE = re.compile(r"(.+):([0-9]{0,9})", re.DOTALL)
_WHOLE_RUN = FilterValue(EVERYTHING)


@dataclass(frozen=True)
class Address:
    """Whatever is None or empty is left to its default."""

    view: str | None = None
    theme: str | None = None
    show: FilterValue = _WHOLE_RUN
    # As a user types them.
    ranks: str = ""
    lines: tuple[Site, ...] = ()
    # The region of the demo's scene during which the rest was chosen.
    scene: str | None = None
    # The view of a page that has no tabs. A link in it can still lead to another `view`.
    only: str | None = None

    def query(self) -> str:
        fixed = self.show.fixed
        values = [
            ("only", self.only),
            ("view", self.view),
            ("theme", self.theme),
            ("region", fixed.region_name),
            ("from", _seconds(fixed.start_ns)),
            ("to", _seconds(fixed.end_ns)),
            ("last", _seconds(self.show.recent_ns)),
            ("ranks", self.ranks or None),
            *(("line", f"{file}:{'' if line is None else line}") for file, line in self.lines),
            ("scene", self.scene),
        ]
        return urlencode([(name, value) for name, value in values if value is not None])


def parse_address(arguments: Mapping[str, Sequence[bytes]]) -> Address:
    """Takes a query's values by name. One that makes no sense is left out."""
    texts = {
        name: [each.decode(errors="replace") for each in all_] for name, all_ in arguments.items()
    }
    given = {name: values[0] for name, values in texts.items() if values}
    start_ns, end_ns, recent_ns = (_ns(given.get(name, "")) for name in ("from", "to", "last"))
    show = FilterValue(EVERYTHING, recent_ns)
    if "region" in given:
        show = FilterValue(Selection(region=given["region"]))
    elif start_ns is not None or end_ns is not None:
        show = FilterValue(Selection(start_ns=start_ns or 0, end_ns=end_ns))
    lines = filter(None, map(_LINE.fullmatch, texts.get("line", ())))
    return Address(
        given["view"] if given.get("view") in VIEWS else None,
        given["theme"] if given.get("theme") in ("light", "dark") else None,
        show,
        given.get("ranks", ""),
        tuple(Site(line[1], int(line[2]) if line[2] else None) for line in lines),
        given.get("scene"),
        given["only"] if given.get("only") in VIEWS else None,
    )


def _seconds(ns: int | None) -> str | None:
    return None if ns is None else units.seconds(ns)


def _ns(seconds: str) -> int | None:
    return int(Decimal(seconds).scaleb(9)) if _SECONDS.fullmatch(seconds) else None
