"""The command line, run in this process."""

import signal
import sys

import pytest

from mpiscope.cli.main import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """`command(*words)` gives the exit status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["mpiscope", *map(str, words)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run
