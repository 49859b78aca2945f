"""What a table's definition states: its columns, and how a recording treats its rows.

Relays read these definitions and do without Polars, so it is imported only for `Table.columns`.
"""

import enum
import functools
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl

# Every stored row says which commit added it, so a snapshot can outlive a merge of its chunks.
COMMIT = "commit"


@dataclass(frozen=True)
class Column:
    """Unless it says otherwise, null has a meaning here, so a chunk may not leave it out."""

    # The name of a Polars type.
    dtype: str
    is_list: bool = False
    # A chunk may lack it, and it is then null. Any column that a released table gains must be so.
    optional: bool = False
    # Analysis cannot do without its values, so a chunk that has only nulls in it is damaged.
    required: bool = False


def optional(column: Column) -> Column:
    return replace(column, optional=True)


def required(column: Column) -> Column:
    return replace(column, required=True)


class Reporter(enum.Enum):
    """Who may report a table's rows: only the hub, or also a relay."""

    HUB = enum.auto()
    RELAY = enum.auto()


@dataclass(frozen=True)
class Sums:
    """A summary that joins neighbouring rows which agree in all but these columns and the span."""

    added: tuple[str, ...]
    maximized: tuple[str, ...] = ()


@dataclass(frozen=True)
class Samples:
    """A summary that keeps some of each rank's rows, and its first if `counters` are still 0."""

    counters: tuple[str, ...]


@dataclass(frozen=True)
class Bins:
    """A summary that puts the rows of `call_bins` into wider bins of time."""


@dataclass(frozen=True)
class Loss:
    """How `drops` counts the rows that the budget takes. They need a rank and a span."""

    # What `drops` calls them. None takes each row's own `name`.
    name: str | None
    # The column that says how many a row stands for. None counts each row once.
    weight: str | None = None


@dataclass(frozen=True)
class Table:
    """A policy, which `with_columns` completes."""

    reporter: Reporter = Reporter.RELAY
    # New rows replace the whole table. Otherwise they are appended, and small chunks are merged.
    latest: bool = False
    # The columns whose least and greatest value are a chunk's `start_ns` and `end_ns`.
    span: tuple[str, str] | None = None
    # How the table is also kept at coarser scales of time, which outlive its own old rows.
    summary: Sums | Samples | Bins | None = None
    # Past this many rows, old ones give way to their summary, whatever the budget.
    most_rows: int | None = None
    # Set if the budget may delete the oldest rows outright.
    loss: Loss | None = None
    # A table of the present whose rows are still growing, and which readers add to this one.
    open_rows: str | None = None
    fields: dict[str, Column] = field(default_factory=dict)

    def with_columns(self, **fields: Column) -> "Table":
        return replace(self, fields=self.fields | fields)

    @functools.cached_property
    def columns(self) -> "pl.Schema":
        import polars as pl

        def dtype(column: Column) -> pl.DataType:
            item: pl.DataType = getattr(pl, column.dtype)()
            return pl.List(item) if column.is_list else item

        return pl.Schema({name: dtype(column) for name, column in self.fields.items()})

    @functools.cached_property
    def stored_columns(self) -> "pl.Schema":
        """The columns of a chunk."""
        return self.with_columns(**{COMMIT: Column("Int64")}).columns
