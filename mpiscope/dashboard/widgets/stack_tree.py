"""The merged stacks of a hang, as nested lists."""

from collections.abc import Sequence

from markupsafe import Markup

from mpiscope._wording import capitalized, ranks_text
from mpiscope.analysis.hangs import stack_tree
from mpiscope.analysis.hangs.stack_tree import Branch, StackTree, Step
from mpiscope.analysis.query.paths import Frame, frame_text
from mpiscope.dashboard.widgets.focus import Focus
from mpiscope.dashboard.widgets.markup import chip, folded, join, muted, tag


def draw(tree: StackTree, focus: Focus) -> Markup:
    others = tree.other_threads and folded("Other threads", _branches(tree.other_threads, focus))
    return tag("div", _branches(tree.chief, focus), others or None, cls="stack-tree")


def _branches(branches: Sequence[Branch], focus: Focus) -> Markup:
    branches, rest = stack_tree.shown(branches)
    items = (
        tag(
            "li",
            tag("b", focus.group(branch.ranks, capitalized(ranks_text(branch.ranks)))),
            *(_step(step, focus) for step in stack_tree.folded_steps(branch.steps)),
            _branches(branch.branches, focus) if branch.branches else None,
        )
        for branch in branches
    )
    return tag("ul", *items, muted(rest, "li") if rest else None)


def _step(step: Step | list[Frame], focus: Focus) -> Markup:
    if isinstance(step, str):
        return tag("div", chip(step, "accent" if step.startswith(("waiting in", "poll")) else ""))
    if isinstance(step, list):
        frames = join(_step(frame, focus) for frame in step)
        return folded(muted(stack_tree.fold_text(step)), frames)
    if step.library is not None or step.line is None:
        return muted(frame_text(step), "div")
    function = (
        None if step.function in (None, "<module>") else tag("span", step.function, cls="key")
    )
    place = focus.place(step.file, step.line, opens="source" if focus.clickable else None)
    return tag(
        "div", function, " ", place, " ", tag("code", step.code, title=step.code), cls="site"
    )
