"""The text that names a tool and its options, as in MPISCOPE_TOOLS: "delay:ranks=1+3"."""

import os
import re
from collections.abc import Mapping
from urllib.parse import unquote

from mpiscope._errors import Error


def _quote(text: str) -> str:
    return re.sub("[%,:=]", lambda match: f"%{ord(match[0]):02X}", text)


def _spell(value: object) -> str:
    if isinstance(value, list | tuple | set | range):
        return "+".join(map(str, value))
    return str(value)


def join(source: str, options: Mapping[str, object]) -> str:
    pairs = [f"{_quote(str(name))}={_quote(_spell(value))}" for name, value in options.items()]
    return ":".join([_quote(source), *pairs])


def split(spec: str) -> tuple[str, dict[str, str]]:
    source, *fields = spec.split(":")
    pairs = (field.partition("=") for field in fields)
    return unquote(source), {unquote(name): unquote(value) for name, _, value in pairs}


def resolve(spec: str | os.PathLike[str]) -> str:
    """The spec with its path checked, and made absolute since ranks may run elsewhere."""
    if not isinstance(spec, str | os.PathLike):
        raise Error(
            f"A tool is a built-in's name, a library's path or a mpiscope.Tool, not {spec!r}."
        )
    whole_is_path = not isinstance(spec, str) or os.path.isfile(spec)
    source, options = (os.fspath(spec), {}) if whole_is_path else split(os.fspath(spec))
    is_file = source.endswith(".py") or (".so" in source and os.path.isfile(source))
    if "/" in source or is_file or not isinstance(spec, str):
        source = os.path.abspath(os.path.expanduser(source))
        if not os.path.isfile(source):
            raise Error(f"The tool {source} is refused: there is no such file.")
    return join(source, options)
