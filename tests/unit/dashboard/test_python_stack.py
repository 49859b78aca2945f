"""Which frames of a stack are folded, and that none is lost."""

import html
import json
import re
import traceback

import pytest

from mpiscope.dashboard.widgets.python_stack import draw

SAMPLE = """\
MainThread:
  cell 2, line 1, in <module>
    import tables
  <frozen importlib._bootstrap>, line 1176, in _find_and_load
  /env/lib/python3.13t/site-packages/six.py, line 7, in load
    return load(name)
  /my site-packages/é.py, line 3, in <module>
    comm.recv()  # <b>
  /usr/lib64/python3.11/threading.py, line 320, in wait
    waiter.acquire()"""


def text(markup, without):
    return html.unescape(re.sub(rf"<{without}>.*?</{without}>|<[^>]*>", "", markup, flags=re.S))


def test_the_users_frames_stay_open_between_the_folded_ones():
    drawn = draw(SAMPLE)
    lines = SAMPLE.splitlines(keepends=True)
    assert text(drawn, without="details") == "".join(lines[:3] + lines[6:8])
    assert re.findall("<summary>(.*?)</summary>", drawn) == [
        "2 frames of importlib and six, ending in load",
        "1 frame of threading, ending in wait",
    ]
    assert text(drawn, without="summary") == SAMPLE


def test_a_traceback_keeps_its_exception_in_sight():
    with pytest.raises(json.JSONDecodeError) as raised:
        json.loads("{")
    whole = "".join(traceback.format_exception(raised.value))
    shown = text(draw(whole), without="details")
    assert 'json.loads("{")' in shown
    assert "decoder.py" not in shown
    assert shown.endswith(f"JSONDecodeError: {raised.value}\n")
    assert text(draw(whole), without="summary") == whole
