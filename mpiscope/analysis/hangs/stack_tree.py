"""The stacks of a hang's ranks merged into one tree, in which ranks part where their paths do."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from mpiscope._wording import capitalized, count_text, frames_text, ranks_text
from mpiscope.analysis.finding import call_name
from mpiscope.analysis.hangs.causes import Hang
from mpiscope.analysis.hangs.evidence import Evidence, Rank
from mpiscope.analysis.hangs.threads import Wait
from mpiscope.analysis.query.paths import Frame, frame_text, merged_frame

# A frame, or words for what a thread does at the end of its stack.
Step = Frame | str
# The steps of the waits at each `place`.
_Known = dict[Hashable, tuple[Step, ...]]

_MOST_BRANCHES = 8
_MOST_UNFOLDED = 2
_STATES = {"running": "running", "sleeping": "sleeping", "io": "waiting for I/O"}


@dataclass(frozen=True)
class Branch:
    """Steps that these ranks share, and the branches into which they then part."""

    ranks: tuple[int, ...]
    steps: tuple[Step, ...]
    branches: tuple["Branch", ...]


@dataclass(frozen=True)
class StackTree:
    # Of each rank, the thread that waits or else the busiest. The causes come first.
    chief: tuple[Branch, ...]
    other_threads: tuple[Branch, ...]

    @property
    def is_flat(self) -> bool:
        """Whether each stack is only the one line that the finding has named."""
        return all(len(branch.steps) <= 2 and not branch.branches for branch in self.chief)


def merge_stacks(hangs: Sequence[Hang]) -> StackTree:
    culprits = {rank for hang in hangs for rank in hang.finding.culprits}
    chief, others = [], []
    known: _Known = {}
    for number in sorted(culprits.union(*(hang.finding.ranks for hang in hangs))):
        evidence = hangs[0].evidence
        rank = evidence.ranks.get(number)
        stacks = [(number, steps) for steps in _stacks(evidence, rank, known)] if rank else []
        chief += stacks[:1]
        others += stacks[1:]
    return StackTree(merge_steps(chief, culprits), merge_steps(others, culprits))


def _stacks(evidence: Evidence, rank: Rank, known: _Known) -> Iterator[tuple[Step, ...]]:
    """The path of a call is exact. Any other thread is where it was last sampled."""
    for wait in sorted(rank.waits, key=lambda wait: wait.since_ns):
        if (key := wait.place) not in known:
            doing = "polling with" if wait.polling else "waiting in"
            doing += f" {call_name(wait.function, wait.site)}"
            known[key] = *map(merged_frame, _path_of(wait)), doing
        yield known[key]
    waiting = {wait.tid for wait in rank.waits}
    for thread in rank.stacks:
        if thread["tid"] not in waiting and (frames := evidence.frames(thread["path"])):
            doing = _STATES.get(thread["state"], "running")
            doing = doing if thread["function"] is None else "in MPI"
            name = "" if thread["main"] else f", on the thread {thread['name'] or thread['tid']}"
            yield *map(merged_frame, frames), doing + name


def _path_of(wait: Wait) -> Sequence[Frame]:
    if wait.site is None:
        return ()
    return wait.site.path or [Frame(None, *wait.site, None, None, None)]


def merge_steps(
    stacks: Iterable[tuple[int, tuple[Step, ...]]], culprits: Collection[int]
) -> tuple[Branch, ...]:
    groups = defaultdict(list)
    for rank, steps in stacks:
        groups[steps[0]].append((rank, steps))
    branches = []
    for group in groups.values():
        columns = zip(*{steps for _, steps in group}, strict=False)
        shared = tuple(c[0] for c in itertools.takewhile(lambda c: len(set(c)) == 1, columns))
        rests = [(rank, steps[len(shared) :]) for rank, steps in group if steps[len(shared) :]]
        ranks = tuple(sorted({rank for rank, _ in group}))
        branches.append(Branch(ranks, shared, merge_steps(rests, culprits)))
    causes = set(culprits)
    return tuple(
        sorted(branches, key=lambda b: (causes.isdisjoint(b.ranks), len(b.ranks), b.ranks))
    )


def shown(branches: Sequence[Branch]) -> tuple[Sequence[Branch], str]:
    """The first few, and words for the rest, if there are more."""
    rest = branches[_MOST_BRANCHES:]
    ranks = ranks_text(rank for branch in rest for rank in branch.ranks)
    words = f"{capitalized(ranks)}: in {count_text(len(rest), 'other place')}" if rest else ""
    return branches[:_MOST_BRANCHES], words


def folded_steps(steps: Sequence[Step]) -> Iterator[Step | list[Frame]]:
    """The steps, with each long run of the frames of libraries as a list."""
    runs = itertools.groupby(steps, lambda step: isinstance(step, Frame) and bool(step.library))
    for installed, group in runs:
        run = list(group)
        if installed and len(run) > _MOST_UNFOLDED:
            yield [step for step in run if isinstance(step, Frame)]
        else:
            yield from run


def fold_text(frames: Sequence[Frame]) -> str:
    libraries = (frame.library or "" for frame in frames)
    return frames_text(len(frames), libraries, frames[-1].function or frames[-1].library)


def tree_lines(branches: Sequence[Branch], indent: str = "") -> Iterator[str]:
    branches, rest = shown(branches)
    for branch in branches:
        yield f"{indent}{capitalized(ranks_text(branch.ranks))}:"
        for step in folded_steps(branch.steps):
            if isinstance(step, Frame):
                yield f"{indent}  {frame_text(step)}{f': {step.code}' if step.code else ''}"
            else:
                yield f"{indent}  {step if isinstance(step, str) else fold_text(step)}"
        yield from tree_lines(branch.branches, f"{indent}  ")
    if rest:
        yield indent + rest


def with_stacks(hang: Hang) -> str:
    """The finding's message for a terminal, with the tree where that says more."""
    tree, message = merge_stacks([hang]), hang.finding.message
    if tree.is_flat:
        return message
    culprits_shown = {rank for branch in tree.chief for rank in branch.ranks}
    if hang.finding.kind == "straggler" and culprits_shown.issuperset(hang.finding.culprits):
        message = message.partition("\n")[0]
    return "\n".join([message, *tree_lines(tree.chief, "  ")])
