"""Finding a group's members in the job, against a search that costs what Open MPI's does."""

import ctypes
import random
import subprocess
from pathlib import Path

import pytest

PROBE = Path(__file__).parents[3] / "mpiscope" / "probe"
SOURCE = """
#include "base/regular_ranks.h"
void find(int *ranks, int count, int size, member_search *search) {
    find_regular_ranks(ranks, count, size, search, NULL);
}
"""
INTS = ctypes.POINTER(ctypes.c_int)
SEARCH = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, INTS, INTS)
SIZE, FOREIGN = 4096, -32766


@pytest.fixture(scope="module")
def find(tmp_path_factory):
    """`find(members)` gives the ranks that are found, and how many comparisons that takes."""
    path = tmp_path_factory.mktemp("build") / "find.so"
    command = ["cc", "-shared", "-fPIC", "-I", PROBE, "-xc", "-", "-o", path]
    subprocess.run(command, input=SOURCE, text=True, check=True)

    def find(members):
        costs, refused = [], []

        def search(_, first, count, candidates, found):
            among = candidates[:count] if candidates else range(SIZE)
            if candidates and len({each for each in among if 0 <= each < SIZE}) < count:
                refused.append(among)
            for at in range(count):
                member = members[first + at]
                found[at] = among.index(member) if member in among else FOREIGN
                costs.append(len(among) if found[at] < 0 else found[at] + 1)

        ranks = (ctypes.c_int * len(members))()
        ctypes.CDLL(path).find(ranks, len(members), SIZE, SEARCH(search))
        assert not refused, "MPI_Group_incl would end the job"
        return list(ranks), sum(costs)

    return find


@pytest.mark.parametrize(
    "members", [range(SIZE), range(SIZE - 1, -1, -1), range(5, SIZE, 3), range(1024, 3072)]
)
def test_evenly_spaced_members_take_linear_time(find, members):
    ranks, comparisons = find(members)
    assert ranks == list(members)
    assert comparisons < 17 * len(members) + 2 * SIZE


@pytest.mark.parametrize("seed", range(5))
def test_any_members_are_found_at_little_more_than_the_plain_cost(find, seed):
    chance = random.Random(seed)
    members = []
    for first in chance.sample(range(0, SIZE, 64), 40):
        members += range(first, first + chance.randrange(64), chance.randrange(1, 4))
        members += [FOREIGN] * chance.randrange(3)
    ranks, comparisons = find(members)
    assert ranks == members
    assert comparisons < sum(SIZE if each < 0 else each + 1 for each in members)
