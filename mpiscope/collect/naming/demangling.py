"""The names that compilers give to functions, as their authors wrote them."""

import re
from collections.abc import Iterable

from mpiscope._processes import capture

_LONGEST_NAME = 200
_FORTRAN_MAIN = ("MAIN__", "_QQmain")
# A module's procedure, as GNU Fortran, Intel's and Flang spell it.
_IN_MODULE = (
    r"__([a-z]\w*?)(?:\.\w+)?_MOD_(\w+)",
    r"([a-z]\w*?)_mp_(\w+)_",
    r"_QM([a-z0-9_]+)P([a-z0-9_]+)",
)
# What a compiler adds to the name of a part or a copy of a function, such as ".cold".
_CLONE = r"(?:\.[\w.]*)?"
_OPERATOR = r"\boperator ?(?:\(\)|\[\]|<=>|->\*?|<<=?|>>=?|[<>]=?)"
_CYTHON = re.compile(r"(?:__pyx_fuse_[\d_]+)?__pyx_(?:f|pf|pw|gb)_(\d\w+)")


def full_names(symbols: Iterable[str]) -> dict[str, str]:
    """By symbol. Those of C++ have their template arguments and parameters."""
    return {symbol: _fortran(symbol) or name for symbol, name in _cxxfilt(symbols).items()}


def short_names(symbols: Iterable[str]) -> dict[str, str]:
    """By symbol. All overloads, instances, parts and copies of a function have one name."""
    names = {}
    for symbol, name in _cxxfilt(symbols, "--no-params").items():
        if name == symbol:
            name = re.sub(rf"(?<=\w){_CLONE}$", "", name, count=1)
            # Fortran adds an underscore to a procedure outside any module.
            name = re.sub(r"^([a-z]\w*[a-z0-9])_$", r"\1", name)
        names[symbol] = (_fortran(symbol) or _cython(_without_arguments(name)))[:_LONGEST_NAME]
    return names


def _cxxfilt(symbols: Iterable[str], *options: str) -> dict[str, str]:
    """Without c++filt, names stay as they are."""
    names = {symbol: symbol for symbol in symbols}
    if mangled := [symbol for symbol in names if re.fullmatch(r"_[ZR][\w.$]+", symbol)]:
        done = capture(["c++filt", *options], timeout_s=10, stdin="\n".join(mangled) + "\n")
        names.update(zip(mangled, done.stdout.splitlines(), strict=False))
    return names


def _fortran(symbol: str) -> str | None:
    if symbol.partition(".")[0] in _FORTRAN_MAIN:
        return "main program"
    match = next(filter(None, (re.fullmatch(each + _CLONE, symbol) for each in _IN_MODULE)), None)
    return None if match is None else f"{match[1]}::{match[2]}"


def _without_arguments(name: str) -> str:
    """Drops template arguments, ABI tags, and the parameters of a function around a lambda."""
    kept, depth = [], 0
    for part in re.findall(rf"{_OPERATOR}|->|.", name.replace("(anonymous namespace)::", "")):
        depth += part in ("<", "(")
        if depth == 0:
            kept.append(part)
        depth = max(depth - (part in (">", ")")), 0)
    # Rust has a hash after a crate's name, and `::` on either side of type arguments.
    short = re.sub(r"\[(?:abi:[^]]*|[0-9a-f]+)]| const(?=::)", "", "".join(kept))
    return short.replace("::::", "::").strip(": ") or name


def _cython(name: str) -> str:
    """Each scope has its length before it, and the function may have a serial number."""
    if (match := _CYTHON.fullmatch(name)) is None:
        return name
    scopes, rest = [], match[1]
    while length := re.match(r"\d+(?=\D)", rest):
        end = length.end() + int(length[0])
        if rest[end : end + 1] != "_" or not rest[end + 1 :].strip("_"):
            break
        scopes.append(rest[length.end() : end])
        rest = rest[end + 1 :]
    return ".".join([*scopes, rest.lstrip("0123456789")])
