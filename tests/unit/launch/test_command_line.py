"""What the commands refuse before they need an MPI, and how they write files."""

import re

import pytest

from mpiscope.export.new_file import new_file


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run python3 app.py", "Say how many ranks"),
        ("run -n 2 mpiexec -n 2 true", "launch line already"),
        ("tune -n 2 srun true", "launch line already"),
        (f"run -n 2 {__file__}", "Write `python .*test_command_line.py`"),
        ("run -n 2 --cvar name true", "NAME=VALUE"),
        ("run -n 1 --hang-after 0 true", "--hang-after takes seconds above zero"),
        ("view .", "not an mpiscope recording"),
        ("view nowhere", "nowhere"),
        ("report .", "is not an mpiscope recording"),
        ("demo --duration 0", "above zero"),
        ("demo --scene sunny", "The scenes are: healthy, "),
    ],
)
def test_bad_input_gets_one_line(command, words, message):
    status, out, err = command(*words.split())
    assert (status, out) == (2, "")
    assert re.fullmatch(f"mpiscope: .*{message}.*\n", err)


def test_a_bad_choice_lists_the_good_ones(command):
    status, _, err = command("run", "-n", 1, "--on-hang", "panic", "true")
    assert status == 2
    assert "'report', 'abort'" in err


def test_the_doctor_gives_a_fix_for_a_prefix_without_an_mpi(command, tmp_path):
    status, out, _ = command("doctor", "--mpi", tmp_path)
    assert status == 1
    assert re.search(r"PROBLEM +MPI +There is no MPI library .* Give the prefix", out)


def test_an_interrupt_leaves_no_half_of_a_file(tmp_path):
    with pytest.raises(KeyboardInterrupt), new_file(tmp_path / "half"):
        raise KeyboardInterrupt
    assert not (tmp_path / "half").exists()
