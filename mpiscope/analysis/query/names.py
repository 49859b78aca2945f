"""Putting names in place of the numbers that a recording stores."""

import numpy as np
import polars as pl

from mpiscope._wording import distinct_names
from mpiscope.recording import Row
from mpiscope.recording.error_classes import error_class_name
from mpiscope.recording.snapshot import Snapshot, derived

INITS = ("MPI_Init", "MPI_Init_thread", "MPI_Session_init")


def is_function(snapshot: Snapshot, *names: str) -> pl.Expr:
    """Whether a row's `function`, which is still a number, is one of these."""
    chosen = snapshot.table("functions").filter(pl.col("name").is_in(names))
    return pl.col("function").is_in(chosen["function"].implode())


def with_site(snapshot: Snapshot, frame: pl.DataFrame) -> pl.DataFrame:
    """Add the `file`, `line`, `caller`, `code` and `method` of each `site`."""
    found = _look_up(_sites(snapshot), frame["site"])
    return frame.hstack([found[name] for name in ("file", "line", "caller", "code", "method")])


def with_names(snapshot: Snapshot, frame: pl.DataFrame) -> pl.DataFrame:
    """As `with_site`, and turn `function` into its name, and add `family`."""
    found = _look_up(_functions(snapshot), frame["function"])
    named = frame.hstack([found["family"]])
    named.replace_column(frame.get_column_index("function"), found["name"].alias("function"))
    return with_site(snapshot, named)


def with_function_name(snapshot: Snapshot, frame: pl.DataFrame) -> pl.DataFrame:
    """Only turn `function` into its name."""
    name = _look_up(_functions(snapshot).select("function", "name"), frame["function"])["name"]
    return frame.clone().replace_column(frame.get_column_index("function"), name.alias("function"))


def with_error_class(snapshot: Snapshot, frame: pl.DataFrame) -> pl.DataFrame:
    """Add the `error_class` of each `error`, such as "MPI_ERR_TRUNCATE". It is null for success."""
    numbers = set(frame["error"].drop_nulls().unique()) - {0}
    if not numbers:
        return frame.hstack(
            [pl.Series("error_class", [None], pl.String).new_from_index(0, frame.height)]
        )
    key = ["generation", "rank", "error"]
    stored = snapshot.table("error_classes").select(*key, "error_class").unique(key)
    # Recordings of version 0.2 and before have only the numbers.
    by_abi = {number: error_class_name(snapshot.info.get("abi"), number) for number in numbers}
    of_abi = pl.col("error").replace_strict(by_abi, default=None, return_dtype=pl.String)
    named = frame.join(stored, on=key, how="left", maintain_order="left")
    return named.with_columns(pl.col("error_class").fill_null(of_abi))


@derived("sites", "paths")
def file_names(snapshot: Snapshot) -> dict[str, str]:
    """What to call those of the run's files that share a name."""
    own = snapshot.table("paths").filter(pl.col("library").is_null())
    return distinct_names({*snapshot.table("sites")["file"].unique(), *own["file"].unique()})


@derived("functions")
def _functions(snapshot: Snapshot) -> pl.DataFrame:
    return _index(snapshot.table("functions"), "function")


@derived("sites")
def _sites(snapshot: Snapshot) -> pl.DataFrame:
    return _index(snapshot.table("sites"), "site")


def _index(definitions: pl.DataFrame, number: str) -> pl.DataFrame:
    """In the order of their numbers, and then a row of nulls for a number that has none."""
    ordered = definitions.drop_nulls(number).unique(number, keep="last").sort(number)
    return pl.concat([ordered, ordered.clear(1)], rechunk=True)


def _look_up(index: pl.DataFrame, numbers: pl.Series) -> dict[str, pl.Series]:
    """A row of `index` for each number. Every refresh does this often, and a join costs more."""
    known = index[numbers.name].head(-1).to_numpy()
    wanted = numbers.cast(pl.Int64).to_numpy()
    rows = np.searchsorted(known, wanted)
    rows[np.append(known, -1)[rows] != wanted] = len(known)
    positions = pl.Series(rows.astype(np.uint32))
    # Unlike `gather`, indexing plans no query.
    return {column.name: column[positions] for column in index}


@derived("communicators")
def latest_communicators(snapshot: Snapshot) -> pl.DataFrame:
    """Each communicator as last described."""
    described = snapshot.table("communicators").drop("edge_ranks", "edge_neighbors")
    return described.unique(["generation", "comm"], keep="last", maintain_order=True)


def comm_name(comm: int | None, row: Row | None) -> str:
    """What to call a communicator in a sentence, given its row if it has one."""
    if row and row["name"]:
        return str(row["name"])
    made = f" (from {row['made_by'].removeprefix('MPI_')})" if row and row["made_by"] else ""
    return f"communicator {comm}{made}"
