"""Lines from debug information. One addr2line stays with a file, and so reads it only once."""

import logging
import os
import re
import select
import subprocess
import weakref
from typing import NamedTuple

from mpiscope._log import survive

# The question must fit a pipe, since nothing is read while it is written.
_ADDRESSES_AT_ONCE = 100
_LONGEST_SILENCE_MS = 20_000
# No code is there, so its answer is known, and shows where the others end.
_NOWHERE = "0x7fffffffffffffff"
_END = f"{_NOWHERE}\n??\n??:0\n".encode()


class Location(NamedTuple):
    """`function` is mangled."""

    function: str | None
    file: str | None = None
    line: int | None = None


def _end(process: subprocess.Popen[bytes]) -> None:
    with process:
        process.kill()


def _locations(answer: str) -> list[Location]:
    """Where it knows no line, addr2line names the nearest symbol, however far away that is."""
    lines, found = answer.splitlines(), []
    for function, place in zip(lines[::2], lines[1::2], strict=False):
        if match := re.fullmatch(r"(?!\?\?)(.+):([1-9]\d{0,8})(?: \(discriminator \d+\))?", place):
            found.append(Location(None if function == "??" else function, match[1], int(match[2])))
    return found[::-1]


class Addr2line:
    """If addr2line is not installed, or once it has failed, no address has a location."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._process: subprocess.Popen[bytes] | None = None
        with survive("starting addr2line", OSError, level=logging.INFO):
            self._process = subprocess.Popen(
                ["addr2line", "--addresses", "--functions", "--inlines", f"--exe={path}"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            self._close = weakref.finalize(self, _end, self._process)

    def locate(self, addresses: list[int]) -> list[list[Location]]:
        """For each address its function and those inlined into that, outermost first."""
        found: list[list[Location]] = []
        if self._process is not None:
            with survive(f"reading the lines of {self._path}", OSError, level=logging.WARNING):
                for start in range(0, len(addresses), _ADDRESSES_AT_ONCE):
                    found += self._ask(self._process, addresses[start : start + _ADDRESSES_AT_ONCE])
                return found
            self._close()
            self._process = None
        return [[] for _ in addresses]

    def _ask(self, process: subprocess.Popen[bytes], addresses: list[int]) -> list[list[Location]]:
        assert process.stdin is not None
        assert process.stdout is not None
        # At the first asking, GNU's gives a static inlined function the name of the one around it.
        question = "".join(f"{address:#x}\n" * 2 for address in addresses) + f"{_NOWHERE}\n"
        process.stdin.write(question.encode())
        poller, output = select.poll(), bytearray()
        poller.register(process.stdout, select.POLLIN)
        while not output.endswith(_END):
            if not poller.poll(_LONGEST_SILENCE_MS):
                raise TimeoutError("addr2line does not answer")
            if not (more := os.read(process.stdout.fileno(), 1 << 16)):
                raise BrokenPipeError("addr2line has ended")
            output += more
        answers = re.split(r"(?m)^0x[0-9a-f]+\n", output.decode(errors="replace"))
        return [_locations(answer) for answer in answers[2:-1:2]]
