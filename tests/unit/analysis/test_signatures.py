"""Comparing types, and finding where signatures met from their uses alone."""

import math
import random
from collections import Counter

import numpy as np
import pytest

from mpiscope.analysis.checks import signatures
from mpiscope.analysis.checks.datatypes import first_difference
from mpiscope.analysis.checks.ordinals import Uses
from mpiscope.analysis.checks.signatures import Party, Side, Signature

INT, FLOAT, DOUBLE = "MPI_INT:4:1", "MPI_FLOAT:4:1", "MPI_DOUBLE:8:1"
PAIR = f"{INT},{DOUBLE}"


@pytest.mark.parametrize(
    ("sent", "received", "length", "severity", "offset"),
    [
        (INT, FLOAT, 4, "error", 0),
        (INT, "MPI_LONG:8:1", 4, "error", 0),
        (INT, "MPI_UNSIGNED:4:1", 4, "warning", 0),
        (DOUBLE, "MPI_C_DOUBLE_COMPLEX:16:1", 16, "warning", 0),
        (DOUBLE, "MPI_BYTE:1:1", 8, "warning", 0),
        (INT, PAIR, 8, "error", 4),
        (f"{PAIR},{INT}", PAIR, 32, "error", 16),
        (f"MPI_UNSIGNED:4:1,{FLOAT}", INT, 8, "error", 4),
    ],
)
def test_types_that_differ(sent, received, length, severity, offset):
    found = first_difference(sent, received, length)
    assert (found.severity, found.offset_bytes) == (severity, offset)


@pytest.mark.parametrize(
    ("sent", "received", "length"),
    [
        ("MPI_LONG:8:1", "MPI_LONG_LONG_INT:8:1", 8),
        ("MPI_DOUBLE_PRECISION:8:1", DOUBLE, 8),
        ("MPI_2INT:8:1", INT, 16),
        ("MPI_DOUBLE_INT:12:1", f"{DOUBLE},{INT}", 24),
        (f"{PAIR},{PAIR}", PAIR, 10**9),
        (INT, PAIR, 4),
        (DOUBLE, "MPI_PACKED:1:1", 8),
        ("", INT, 4),
    ],
)
def test_types_that_agree_or_are_unknown(sent, received, length):
    assert first_difference(sent, received, length) is None


def uses_of(calls):
    """As the probe keeps them, given each member's content at each ordinal. None is uncounted."""
    rows = []
    for member, contents in enumerate(calls):
        for content in sorted(set(contents) - {None}):
            at = [ordinal for ordinal, each in enumerate(contents, 1) if each == content]
            stride = math.gcd(*(ordinal - at[0] for ordinal in at))
            rows.append((member, content, at[0], at[-1], len(at), stride))
    return np.array(rows)


def conflicts(calls):
    """Contents are of two lines for each of three types, and all members send and receive."""
    rows = uses_of(calls)

    def party(row):
        side = Side(((INT, FLOAT, "MPI_C_BOOL:4:1")[rows[row, 1] % 3],), (4,), None)
        return Party(Signature(1, int(rows[row, 1]), None, None, side, side), int(rows[row, 0]))

    return rows, Uses(rows, party, signatures.in_collective).conflicts(len(calls), set())


def random_calls(rng):
    pattern = [rng.randrange(3) for _ in range(rng.randint(1, 5))]
    types = [
        rng.randrange(3) if rng.random() < 0.1 else each for each in pattern * rng.randint(1, 12)
    ]
    calls = [[each + 3 * (rng.random() < 0.2) for each in types] for _ in range(rng.randint(2, 6))]
    for contents in calls:
        del contents[rng.randint(len(types) // 2 + 1, len(types) + 5) :]
        if len(contents) > 1 and rng.random() < 0.2:
            contents[rng.randrange(len(contents))] = None
    return calls


def test_members_that_agree_have_no_conflict():
    rng = random.Random(1)
    assert [calls for _ in range(300) if conflicts(calls := random_calls(rng))[1]] == []


def test_each_conflict_took_place_at_least_as_often_as_it_says():
    rng, checked = random.Random(2), Counter()
    for _ in range(300):
        calls = random_calls(rng)
        for _ in range(rng.randint(1, 3)):
            contents = rng.choice(calls)
            for at in range(rng.randrange(len(contents)), len(contents), rng.choice([2, 3, 1000])):
                contents[at] = rng.randrange(6) if at % 5 == 0 else contents[at - 1] or 1
        rows, found = conflicts(calls)
        for each in found:
            ours, theirs = (calls[rows[row, 0]] for row in (each.one, each.other))
            pairs = [(a, b) for a, b in zip(ours, theirs, strict=False) if None not in (a, b)]
            assert ours[each.ordinal - 1] % 3 != theirs[each.ordinal - 1] % 3
            assert 1 <= each.times <= sum(a % 3 != b % 3 for a, b in pairs)
            checked[each.times > 1] += 1
    assert min(checked[False], checked[True]) > 100


def test_a_new_signature_is_always_held_against_complete_members():
    rng = random.Random(3)
    for _ in range(200):
        types = [rng.randrange(2) for _ in range(40)]
        wrong, at = list(types), rng.randrange(40)
        wrong[at] = 2
        assert {each.ordinal for each in conflicts([types, types, wrong])[1]} == {at + 1}


def test_regular_uses_are_counted_exactly():
    [one, _] = conflicts([[0, 1] * 600, [0, 1, 0, 1, 0, 2] * 200])[1]
    assert (one.ordinal, one.times, one.is_exact) == (6, 200, True)


def test_the_one_wrong_block_of_many_is_found():
    def party(row):
        sizes = [4 * ((row + peer) % 3) for peer in range(9)]
        expected = [size + 4 * ((row, peer) == (5, 2)) for peer, size in enumerate(sizes)]
        sides = (Side((INT,), tuple(each), None) for each in (sizes, expected))
        return Party(Signature(1, 1, None, None, *sides), row)

    rows = np.array([(member, member, 1, 1, 1, 0) for member in range(9)])
    [found] = Uses(rows, party, signatures.in_collective).conflicts(9, set())
    assert (found.one, found.other, found.disagreement.subject) == (2, 5, "count")


@pytest.mark.parametrize(
    ("sent", "into", "severity"),
    [
        ("F3x4", "C3x4", "error"),
        ("F3x4", "C2x3x4", "warning"),
        ("F3x4", "C4x3", None),
        ("C3x4", "C6x2", None),
    ],
)
def test_layouts(sent, into, severity):
    one, other = (Side((INT,), (8,), layout) for layout in (sent, into))
    parties = (Party(Signature(1, 1, None, None, *sides)) for sides in ((one, None), (None, other)))
    found = signatures.in_message(*parties)
    assert (found and found.severity) == severity
