"""Holding an engine between cells, with a stand-in for the C core."""

from unittest import mock

from mpiscope.rank.cell_gate import CellGate


def test_only_an_idle_engine_is_held_and_by_one_write_until_that_expires():
    gate = CellGate(mock.Mock())
    assert not gate.hold("first", 5, now_s=10)
    gate.set_engine(print)
    gate.begin_cell()
    assert not gate.hold("first", 5, now_s=10)
    gate.end_cell()
    assert gate.hold("first", 5, now_s=10)
    assert not gate.hold("second", 5, now_s=14)
    assert gate.hold("second", 5, now_s=15)
    assert gate.hold("second", 0, now_s=16)
    assert gate.hold("third", 5, now_s=16)


def test_only_an_idle_engine_is_woken_for_a_turn():
    gate, wake = CellGate(mock.Mock()), mock.Mock()
    gate.set_engine(wake)
    gate.begin_cell()
    gate.ask_for_turn()
    wake.assert_not_called()
    gate.end_cell()
    gate.ask_for_turn()
    wake.assert_called_once()
