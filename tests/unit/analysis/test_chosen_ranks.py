"""The keyword `ranks`, as every method reads it."""

import numpy as np
import pytest

import mpiscope
from mpiscope.analysis.query.limits import chosen_ranks


@pytest.mark.parametrize(
    ("given", "meant"),
    [(None, [0, 1, 2]), (1, [1]), ([2, 0, 2], [0, 2]), (np.arange(2), [0, 1]), (iter([1]), [1])],
)
def test_ranks_come_back_sorted_and_once(given, meant):
    assert chosen_ranks(given, 3) == meant


@pytest.mark.parametrize("given", [3, -1, [], 1.0, True, "1", [0, None], range(10**12)], ids=repr)
def test_anything_else_is_refused(given):
    with pytest.raises(mpiscope.Error, match="one or more of the ranks 0 to 2"):
        chosen_ranks(given, 3)
