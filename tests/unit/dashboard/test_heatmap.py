"""The labels on a heat map's cells."""

import numpy as np
from bokeh.models import Text

from mpiscope.dashboard.plots.heatmap import Heatmap


def test_each_set_of_labels_has_one_colour_that_reads_on_its_cells():
    heatmap, values = Heatmap(None, "rank", "peer", {}), np.array([[np.nan, 1], [9, 10]])
    heatmap.draw(values, 2, [], "{:g}".format)
    labels = {
        each.glyph.text_color: list(
            zip(*map(each.data_source.data.get, ("y", "x", "text")), strict=True)
        )
        for each in heatmap.figure.renderers
        if isinstance(each.glyph, Text)
    }
    assert labels == {"#fff": [(0, 1, "1")], "#111": [(1, 0, "9"), (1, 1, "10")]}
