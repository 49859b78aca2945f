"""The findings and the main views as one page, which needs no server and no network."""

import shlex
from collections.abc import Callable, Iterable, Sequence

from markupsafe import Markup

from mpiscope._wording import duration_text
from mpiscope.analysis import comparison, tuning
from mpiscope.analysis.query.names import file_names
from mpiscope.analysis.run_summary import ending_text
from mpiscope.dashboard import static
from mpiscope.dashboard.page.static_page import HEAD_SCRIPTS
from mpiscope.dashboard.page.static_view import draw_once, embed_cards
from mpiscope.dashboard.page.status_line import read_status_line
from mpiscope.dashboard.views import VIEWS
from mpiscope.dashboard.widgets.components import STYLE
from mpiscope.dashboard.widgets.focus import Focus
from mpiscope.dashboard.widgets.markup import incomplete, join, left_out, notice, table, tag
from mpiscope.protocol.tuning import TuningState
from mpiscope.recording.snapshot import Snapshot

_PAGE = Markup(static.read("report.html"))
_VIEW_NAMES = (
    *("overview", "diagnosis", "source", "flame", "call_sites"),
    *("timeline", "waits", "messages", "dropped"),
)
_MOST_LINES = 40
_DIFFERENCES = {"Compute": "compute_ns", "Waiting": "wait_ns", "Other MPI": "other_mpi_ns"}


def report_page(
    snapshot: Snapshot, earlier: Snapshot | None, track: Callable[[Sequence[str]], Iterable[str]]
) -> str:
    """The report's HTML. `track` wraps the loop over the views' names, as a progress bar does."""
    views, gaps = zip(
        *(draw_once(VIEWS[name], snapshot, in_report=True) for name in track(_VIEW_NAMES)),
        strict=True,
    )
    cards, script = embed_cards(views)

    parts = [
        (view.name, view.title, view.static_help_text or view.help_text,
         alert + tag("div", drawn, cls="cards"))
        for view, alert, drawn in zip(views, gaps, cards, strict=True)
    ]  # fmt: skip
    if earlier is not None:
        help_text = f"The mean rank's time by line, against {earlier.path.name}."
        parts.insert(2, ("comparison", "Comparison", help_text, _comparison(earlier, snapshot)))
    if (tuned := TuningState.from_info(snapshot.info)) is not None:
        card = tag("section", tuning.as_html(tuned), cls="card")
        parts.insert(0, ("tuning", "Tuning", "Each dot is the time of one trial.", card))
    ending = tag("p", ending_text(snapshot))
    if snapshot.live:
        ending = notice("The run was still going when this was written.")
    status = read_status_line(snapshot)
    page = _PAGE.format(
        title=snapshot.path.name,
        style=Markup(STYLE),
        scripts=HEAD_SCRIPTS,
        folder=shlex.quote(snapshot.path.name),
        status=status.draw(Markup(), static=True),
        ending=join([ending, status.no_contact]),
        links=join(tag("a", title, href=f"#{name}") for name, title, _, _ in parts),
        parts=join(
            tag("article", tag("h1", title), tag("p", help_text, cls="help"), body, id=name)
            for name, title, help_text, body in parts
        ),
        script=script,
    )
    return str(page)


def _comparison(earlier: Snapshot, snapshot: Snapshot) -> Markup:
    compared, gaps = comparison.compare(earlier, snapshot)
    # A file that has only moved between the runs keeps its short name.
    focus = Focus(file_names=file_names(earlier) | file_names(snapshot))
    rows = []
    for row in compared.lines.head(_MOST_LINES).iter_rows(named=True):
        side, remark = comparison.side_shown(row)
        changes = (row[column] for column in _DIFFERENCES.values())
        rows.append(
            [
                focus.site(row[f"{side}file"], row[f"{side}line"], row["code"]),
                remark if remark == "new" else duration_text(row["before_ns"]),
                remark if remark == "gone" else duration_text(row["after_ns"]),
                *(("+" if ns > 0 else "") + duration_text(ns) for ns in changes),
            ]
        )
    columns = {"Line": "rest"} | dict.fromkeys(("Before", "After", *_DIFFERENCES), "number")
    lines = table(columns, rows, left_out(compared.lines.height, len(rows), "lines"))
    settings = compared.changes or ("MPI, cvars, tools and placement are the same.",)
    card = tag("section", lines, *(tag("p", change) for change in settings), cls="card")
    return incomplete(gaps) + card
