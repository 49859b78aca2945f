"""A scaling study as one page, which needs no server and no network."""

from collections.abc import Mapping
from typing import Any

from markupsafe import Markup

from mpiscope.analysis.compute import scaling_tables
from mpiscope.dashboard import static
from mpiscope.dashboard.page.static_page import HEAD_SCRIPTS, framed
from mpiscope.dashboard.page.static_view import embed_figures
from mpiscope.dashboard.plots.scaling import efficiency_figure, speedup_figure
from mpiscope.dashboard.widgets.components import STYLE
from mpiscope.dashboard.widgets.markup import folded, incomplete, join, muted, table, tag
from mpiscope.dashboard.widgets.saving import PICTURE, save_buttons, saved_note

_PAGE = Markup(static.read("scaling.html"))


def scaling_page(report: Mapping[str, Any]) -> str:
    runs, weak = report["runs"], report["scaling"] == "weak"
    figures, script = embed_figures([speedup_figure(runs, weak), efficiency_figure(runs)])
    note = saved_note((), (), report["incomplete"])
    page = _PAGE.format(
        title=scaling_tables.title(report),
        style=Markup(STYLE),
        scripts=HEAD_SCRIPTS,
        gaps=incomplete(report["incomplete"]),
        runs=_table(scaling_tables.runs_table(report)),
        figures=join(
            tag("div", figure, save_buttons(name, note), cls=PICTURE)
            for name, figure in zip(("Speedup", "Efficiency"), figures, strict=True)
        ),
        lines=_table(scaling_tables.lines_table(report)),
        script=script,
    )
    return str(page)


def scaling_display(report: Mapping[str, Any], table_html: str) -> str:
    """The page as a cell's output, above Polars's own HTML of the study's table."""
    page = framed(scaling_page(report), scaling_tables.title(report))
    return str(page + folded("The DataFrame", Markup(table_html)))


def _table(text: scaling_tables.TextTable) -> Markup:
    columns = {name.removeprefix(">"): "number" if name[0] == ">" else "" for name in text.headings}
    return table(columns, text.rows, text.note) if text.rows else muted(text.note, "p")
