"""The banner above every view while the run hangs, or once it has an error."""

from markupsafe import Markup

from mpiscope._wording import count_text
from mpiscope.analysis.checks.rules import recent_faults
from mpiscope.analysis.diagnosis import title
from mpiscope.analysis.hangs.causes import find_hangs
from mpiscope.dashboard.widgets.markup import finding_tone, muted, tag
from mpiscope.recording.snapshot import Snapshot


def hang_banner(snapshot: Snapshot, can_restart: bool) -> Markup:
    """Names the most specific cause of a hang. It is empty if nothing hangs."""
    # Ranks that are being stopped one by one look as if some had crashed.
    hangs = [] if snapshot.live and snapshot.info.get("restarting") else find_hangs(snapshot)
    if not hangs:
        return Markup()
    finding = hangs[0].finding
    more = muted(f" And {count_text(len(hangs) - 1, 'more finding')}.") if hangs[1:] else None
    message = finding.message.partition("\n")[0]
    heading = title(finding) if snapshot.live else f"When the run ended: {title(finding).lower()}"
    text = tag("div", tag("b", f"{heading}. "), message, more, cls="summary")
    buttons = [tag("button", "Diagnosis", data_action="open", data_view="diagnosis")]
    if can_restart and snapshot.live:
        why = "An interrupt cannot free a rank that is blocked in MPI. Variables will be lost."
        # The generation keeps a second click, or a second viewer's, from restarting twice.
        generation = hangs[0].generation
        buttons.append(
            tag("button", "Restart", title=why, data_action="restart", data_generation=generation)
        )
    actions = tag("div", *buttons, cls="actions")
    if not snapshot.live:
        return tag("div", text, actions, cls="hang banner notice accent", role="status")
    classes = f"hang banner present notice {finding_tone(finding)}"
    return tag("div", text, actions, cls=classes, role="alert")


def error_banner(snapshot: Snapshot) -> Markup:
    """Names the first certain fault, if any. While the run goes on, it names the latest."""
    is_restarting = snapshot.live and snapshot.info.get("restarting")
    errors = [] if is_restarting else [each for each in recent_faults(snapshot) if each.certain]
    if not errors:
        return Markup()
    more = muted(f" And {count_text(len(errors) - 1, 'more error')}.") if errors[1:] else None
    error = max(errors, key=lambda each: each.time_ns) if snapshot.live else errors[0]
    message = error.message.partition("\n")[0]
    text = tag("div", tag("b", f"{title(error)}. "), message, more, cls="summary")
    button = tag("button", "Diagnosis", data_action="open", data_view="diagnosis")
    return tag(
        "div", text, tag("div", button, cls="actions"), cls="fault banner notice bad", role="status"
    )
