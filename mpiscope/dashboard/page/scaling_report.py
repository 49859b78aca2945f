"""A scaling study as one page, which needs no server and no network."""

from collections.abc import Mapping
from typing import Any

from markupsafe import Markup

from mpiscope.analysis.compute import scaling_tables
from mpiscope.dashboard import static
from mpiscope.dashboard.page.static_view import THEME_SCRIPT, embed_figures
from mpiscope.dashboard.plots.scaling import efficiency_figure, speedup_figure
from mpiscope.dashboard.widgets.components import STYLE
from mpiscope.dashboard.widgets.markup import incomplete, join, muted, table, tag

_PAGE = Markup(static.read("scaling.html"))


def scaling_page(report: Mapping[str, Any]) -> str:
    runs, weak = report["runs"], report["scaling"] == "weak"
    figures, script = embed_figures([speedup_figure(runs, weak), efficiency_figure(runs)])
    page = _PAGE.format(
        title=scaling_tables.title(report),
        style=Markup(STYLE),
        theme=THEME_SCRIPT,
        gaps=incomplete(report["incomplete"]),
        runs=_table(scaling_tables.runs_table(report)),
        figures=join(tag("div", each) for each in figures),
        lines=_table(scaling_tables.lines_table(report)),
        script=script,
    )
    return str(page)


def _table(text: scaling_tables.TextTable) -> Markup:
    columns = {name.removeprefix(">"): "number" if name[0] == ">" else "" for name in text.headings}
    return table(columns, text.rows, text.note) if text.rows else muted(text.note, "p")
