"""The public tables as CSV files, and in pandas."""

import csv
import importlib.util
import json
import re

import polars as pl
import pytest

import mpiscope

pytestmark = [pytest.mark.any_mpi, pytest.mark.filterwarnings("ignore::mpiscope.IncompleteWarning")]

TABLES = [
    name
    for name, method in vars(mpiscope.Recording).items()
    if name[0] != "_" and getattr(method, "__annotations__", {}).get("return") is pl.DataFrame
]
TEXTS = {
    "=1+1": "'=1+1",
    "+A1": "'+A1",
    "-2+3": "'-2+3",
    "@SUM(A1)": "'@SUM(A1)",
    "  =1": "'  =1",
    "\tx": "'\tx",
    "\r=1": "'\r'=1",
    "\uff1d1": "'\uff1d1",
    '"=1': "'\"=1",
    "'=1": "''=1",
    "a;=1": "a;'=1",
    'a",=1': 'a",=1',
    "a\n@b": "a\n'@b",
    "-1": "-1",
    "x = -y, é": "x = -y, é",
}


def read(path, **dialect):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file, **dialect))


def as_text(value):
    if isinstance(value, bool | list):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)


@pytest.fixture(scope="module", params=["every_operation", "format_1"])
def run(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def tables(run):
    assert {"calls", "call_paths", "drops"} < set(TABLES)
    return {name: getattr(run, name)() for name in TABLES}


def test_each_table_has_a_file_with_its_rows(export, run, tables):
    path, gaps = export(run, "csv")
    assert {file.stem for file in path.glob("*.csv")} == tables.keys()
    for name, table in tables.items():
        header, *rows = read(path / f"{name}.csv")
        assert header == table.columns
        for column, cells in zip(table, zip(*rows, strict=True), strict=bool(rows)):
            if column.dtype.is_float():
                found = pl.Series([float(cell) for cell in cells if cell]).sort().to_list()
                assert found == pytest.approx(column.drop_nulls().sort().to_list())
            else:
                unmarked = (re.sub(r"(^|[;\r\n])'", r"\1", cell) for cell in cells)
                assert sorted(unmarked) == sorted(map(as_text, column.to_list())), name
        assert len(rows) == table.height
    assert [file.read_text() for file in path.glob("*.txt")] == (
        ["\n".join(gaps) + "\n"] if gaps else []
    )


def test_a_gap_names_its_tables(export, restarted):
    path, _ = export(restarted, "csv")
    lines = (path / "INCOMPLETE.txt").read_text().splitlines()
    assert any(re.match("Rank 0 lost 2 call records.* This concerns calls, ", n) for n in lines)


def test_no_text_becomes_a_formula(export, recording_of):
    regions = [
        {"name": text, "index": 0, "start_ns": start_ns, "end_ns": 100}
        for start_ns, text in enumerate(TEXTS, -3)
    ]
    path, _ = export(recording_of(regions=regions), "csv")
    header, *rows = read(path / "regions.csv")
    assert [row[header.index("name")] for row in rows] == list(TEXTS.values())
    assert rows[0][header.index("start_ns")] == "-3"
    cells = [cell for row in read(path / "regions.csv", delimiter=";") for cell in row]
    assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]


def test_each_table_converts_to_pandas(tables, missing):
    if not importlib.util.find_spec("pyarrow"):
        missing("no package pyarrow; install the extra mpiscope[pandas]")
    for name, table in tables.items():
        frame = table.to_pandas()
        assert (list(frame.columns), len(frame)) == (table.columns, table.height), name
        exact = table.to_pandas(use_pyarrow_extension_array=True)
        assert pl.from_pandas(exact).rows() == table.rows(), name
