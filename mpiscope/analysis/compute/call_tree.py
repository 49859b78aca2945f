"""The ranks' call paths merged into one tree, as the boxes of a flame graph."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from mpiscope.analysis.compute.call_paths import viewed_paths
from mpiscope.analysis.query.activity import Floats
from mpiscope.analysis.query.paths import Frame, merged_frame, with_ancestors
from mpiscope.analysis.query.selection import Selection
from mpiscope.recording.grouping import Groups
from mpiscope.recording.snapshot import Snapshot

Kind = Literal["all", "own", "library", "mpi", "wait", "threads", "unknown"]

# Of the graph's width.
_NARROWEST = 0.004
_NO_FRAME = Frame(None, None, None, None, None, None)


class Node(NamedTuple):
    kind: Kind
    frame: Frame = _NO_FRAME


# The nodes from the root, which is left out, down to one node.
Branch = tuple[Node, ...]


@dataclass(frozen=True)
class Box:
    """`left` and `width` are shares of the graph. `usual_ns` is set in a difference."""

    branch: Branch
    left: float
    width: float
    time_ns: float
    # The part of that which is outside MPI, and the samples that it rests on.
    sampled_ns: float
    samples: int
    usual_ns: float | None = None

    @property
    def node(self) -> Node:
        return self.branch[-1] if self.branch else Node("all")


class CallTree:
    """Node 0 is the root, and a node's parent has a lower number."""

    def __init__(self, snapshot: Snapshot, selection: Selection) -> None:
        rows, self.gaps = viewed_paths(snapshot, selection)
        self._branches: list[Branch] = [()]
        self._parents = [0]
        self._numbers: dict[tuple[int, Node], int] = {}
        self._rows = pl.concat(
            self._place(snapshot, rows.filter(main=main), main) for main in (True, False)
        )
        self.ranks: list[int] = rows["rank"].unique().sort().to_list()
        outside = rows.filter("main", pl.col("mpi_function").is_null())
        self._computed_ns = dict(outside.group_by("rank").agg(pl.sum("time_ns")).rows())

    def busiest(self, ranks: list[int]) -> int | None:
        """The one of these ranks that computes longest."""
        return max(ranks, key=lambda rank: self._computed_ns.get(rank, 0), default=None)

    def mean(self, ranks: list[int], zoom: Branch = ()) -> list[Box]:
        """The mean of these ranks, from the node `zoom` down."""
        rows = self._rows.filter(pl.col("rank").is_in(ranks))
        times = self._totals(rows, "time_ns")
        return list(self._boxes(zoom, times, rows, len(ranks)))

    def difference(self, rank: int, zoom: Branch = ()) -> list[Box]:
        """One rank against the median of the others. A box is as wide as the greater of the two."""
        own, others = self._rows.filter(rank=rank), self._rows.filter(pl.col("rank") != rank)
        times = self._totals(own, "time_ns")
        ranks = np.array([other for other in self.ranks if other != rank])
        # A median is at most twice the mean, so these are all the nodes that can be wide enough.
        bounds = np.maximum(times, 2 * self._totals(others, "time_ns") / len(ranks))
        top = self._find(zoom)
        kept = np.flatnonzero((bounds >= bounds[top] * _NARROWEST / 2) & (bounds > 0))
        row_of = np.zeros(len(self._parents), np.int64)
        row_of[kept] = np.arange(len(kept))
        for node, parent in enumerate(self._parents):
            row_of[node] = row_of[node] or row_of[parent]
        by_rank = np.zeros((max(len(kept), 1), len(ranks)))
        cells = row_of[others["node"].to_numpy()], np.searchsorted(ranks, others["rank"].to_numpy())
        np.add.at(by_rank, cells, others["time_ns"].to_numpy())
        usual, widths, inner = np.zeros((3, len(self._parents)))
        for node in kept[::-1]:
            usual[node] = np.median(by_rank[row_of[node]])
            widths[node] = max(times[node], usual[node], inner[node])
            if node:
                by_rank[row_of[self._parents[node]]] += by_rank[row_of[node]]
                inner[self._parents[node]] += widths[node]
        return list(self._boxes(zoom, widths, own, 1, usual))

    def _place(self, snapshot: Snapshot, rows: pl.DataFrame, main: bool) -> pl.DataFrame:
        """Makes the nodes that these rows need, and gives each row's `node`."""
        nodes = {0: 0 if main else self._child(0, Node("threads"))}
        for path, parent, frame in with_ancestors(snapshot, rows["path"]):
            node = Node("own" if frame.library is None else "library", merged_frame(frame))
            above = nodes.get(parent, nodes[0])
            repeats = self._branches[above][-1:] == (node,)
            nodes[path] = above if repeats else self._child(above, node)

        def leaves(
            path: int, call: str | None, caller: str, file: str | None, line: int, code: str
        ) -> tuple[int, int]:
            node = nodes.get(path, nodes[0])
            if node == nodes[0]:
                site = Node("own", Frame(caller, file, line, code, None, None))
                node = self._child(node, site if file else Node("unknown"))
            if call is None:
                return node, node
            node = self._child(node, Node("mpi", _NO_FRAME._replace(function=call)))
            return node, self._child(node, Node("wait"))

        rows = rows.with_columns(call=pl.coalesce("method", "mpi_function"))
        key = ["path", "call", "caller", "file", "line", "code"]
        # The site stands for its line.
        calls = rows.select("path", "site", pl.col("call").cast(pl.Categorical).to_physical())
        alike = Groups(calls, calls.columns)
        distinct = rows.select(key)[alike.firsts]
        schema = {"node": pl.Int64, "wait_node": pl.Int64}
        found = pl.DataFrame([leaves(*row) for row in distinct.rows()], schema, orient="row")
        rows = rows.hstack(found[alike.numbers])
        rest = rows.select("rank", "node", pl.col("time_ns") - pl.col("wait_ns"), "samples")
        waits = rows.select("rank", node="wait_node", time_ns="wait_ns", samples="samples")
        return pl.concat([rest, waits.filter(pl.col("time_ns") > 0)])

    def _child(self, parent: int, node: Node) -> int:
        number = self._numbers.setdefault((parent, node), len(self._parents))
        if number == len(self._parents):
            self._parents.append(parent)
            self._branches.append((*self._branches[parent], node))
        return number

    def _find(self, branch: Branch) -> int:
        """The node, or else its nearest ancestor that is in the tree."""
        number = 0
        for node in branch:
            if (number, node) not in self._numbers:
                break
            number = self._numbers[number, node]
        return number

    def _totals(self, rows: pl.DataFrame, column: str) -> Floats:
        """Each node's sum, with all that is below it."""
        size = len(self._parents)
        sums = np.bincount(rows["node"].to_numpy(), rows[column].to_numpy(), size).tolist()
        for node in range(size - 1, 0, -1):
            sums[self._parents[node]] += sums[node]
        return np.array(sums, np.float64)

    def _boxes(
        self,
        zoom: Branch,
        widths: Floats,
        rows: pl.DataFrame,
        ranks: int,
        usual: Floats | None = None,
    ) -> Iterator[Box]:
        """The ancestors of `zoom` at full width, and then all that is wide enough to be seen."""
        times, samples = self._totals(rows, "time_ns"), self._totals(rows, "samples")
        sampled = self._totals(rows.filter(pl.col("samples") > 0), "time_ns")

        def box(node: int, left: float, width: float) -> Box:
            amounts = times[node] / ranks, sampled[node] / ranks, int(samples[node])
            compared = None if usual is None else usual[node]
            return Box(self._branches[node], left, width, *amounts, compared)

        top = self._find(zoom)
        while top and not widths[top]:
            top = self._parents[top]
        if not widths[top]:
            return
        for depth in range(len(self._branches[top])):
            yield box(self._find(zoom[:depth]), 0, 1)
        children = defaultdict(list)
        for node in (np.flatnonzero(widths[1:] >= widths[top] * _NARROWEST) + 1).tolist():
            children[self._parents[node]].append(node)
        waiting = [(top, 0.0)]
        while waiting:
            node, left = waiting.pop()
            yield box(node, left, widths[node] / widths[top])
            for child in sorted(children[node], key=lambda each: _order(self._branches[each][-1])):
                waiting.append((child, left))
                left += widths[child] / widths[top]


def _order(node: Node) -> tuple[object, ...]:
    """By place in the source, not by time, so that boxes keep their order as a run goes on."""
    frame = node.frame
    last = node.kind in ("unknown", "threads")
    return last, node.kind != "own", frame.file or "", frame.line or 0, frame.function or ""
