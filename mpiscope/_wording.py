"""Ranks, times, sizes and places as they read in a sentence."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

_MOST_NAMED = 8
_MOST_LIBRARIES = 3


def listing(words: Sequence[str], joint: str = "and") -> str:
    """Join words as in: a, b and c."""
    return f"{', '.join(words[:-1])} {joint} {words[-1]}" if len(words) > 1 else "".join(words)


def consecutive_ranges(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """The first and last of each unbroken run."""
    every = set(numbers)
    if every and len(every) == (last := max(every)) - (first := min(every)) + 1:
        return [(first, last)]
    firsts = sorted(number for number in every if number - 1 not in every)
    lasts = sorted(number for number in every if number + 1 not in every)
    return list(zip(firsts, lasts, strict=True))


def ranks_text(ranks: Iterable[int], joint: str = "and", most_named: int = _MOST_NAMED) -> str:
    """Name ranks as in: rank 2; ranks 0, 1 and 3; ranks 0 to 511 and 513."""
    every = set(ranks)
    words, unnamed = list[str](), len(every)
    for first, last in consecutive_ranges(every)[:most_named]:
        run = range(first, last + 1)
        parts = [(f"{first} to {last}", len(run))] if len(run) > 3 else [(str(n), 1) for n in run]
        for word, count in parts[: most_named - len(words)]:
            words.append(word)
            unnamed -= count
    if unnamed:
        words.append(f"{unnamed:,} more")
    return f"{'rank' if len(every) == 1 else 'ranks'} {listing(words, joint)}"


def capitalized(text: str) -> str:
    """Capitalize the first letter and leave the others, unlike `str.capitalize`."""
    return text[:1].upper() + text[1:]


def exit_text(status: int) -> str:
    """How a process ended, from its `Popen.returncode`."""
    return f"with status {status}" if status >= 0 else f"by signal {-status}"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def frames_text(count: int, libraries: Iterable[str], last: str | None) -> str:
    """Stand for frames that are folded away, as in: 5 frames of numpy and scipy, ending in dot."""
    names = list(dict.fromkeys(libraries))
    if len(names) > _MOST_LIBRARIES:
        names[_MOST_LIBRARIES - 1 :] = ["others"]
    return f"{count_text(count, 'frame')} of {listing(names)}, ending in {last}"


def duration_text(ns: float) -> str:
    for unit, scale in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)):
        if abs(ns) >= scale:
            return f"{_figure(ns / scale)} {unit}"
    return f"{ns:.0f} ns"


def bytes_text(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(size) >= scale:
            return f"{_figure(size / scale)} {unit}"
    return f"{size:.0f} B"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.5 else f"{value:.3g}"


def distinct_names(files: Iterable[str | None]) -> dict[str, str]:
    """For files that share a name, the shortest end of each path that no other has."""
    paths = {file: file.split("/") for file in files if file}
    ends = Counter(tuple(path[start:]) for path in paths.values() for start in range(len(path)))
    names = {}
    for file, path in paths.items():
        start = len(path) - 1
        while start > 0 and ends[tuple(path[start:])] > 1:
            start -= 1
        if start < len(path) - 1:
            names[file] = "/".join(path[start:])
    return names


def shortened(text: str, longest: int) -> str:
    """Cut text in the middle, so that a line number at its end stays."""
    half = (longest - 1) // 2
    return text if len(text) <= longest else f"{text[:half]}…{text[-half:]}"


def place_text(file: str | None, line: int | None, names: Mapping[str, str] | None = None) -> str:
    """Name a line as in: cell 4, line 9; solver.py, line 9. `names` is from `distinct_names`."""
    if not file:
        return "an unknown line"
    if file.startswith("<frozen importlib"):
        # None of the user's lines led there, as when an engine starts and imports mpi4py.
        return "an import"
    name = (names or {}).get(file) or file.rsplit("/", 1)[-1]
    return f"{name}, line {line}" if line else name


def printable(text: str) -> str:
    """Text whose control characters, line ends aside, cannot command a terminal."""
    return "".join(char if char.isprintable() or char == "\n" else "\ufffd" for char in text)
