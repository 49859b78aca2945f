"""Builds api.md from the public names' signatures and docstrings. `make docs` runs it."""

import dataclasses
import enum
import inspect
import re
from pathlib import Path

import mpiscope
from mpiscope import mpit
from mpiscope.analysis.comparison import Comparison
from mpiscope.analysis.finding import PathFrame, Site
from mpiscope.analysis.tuning import Tuning
from mpiscope.rank.additions import AddedCvar, AddedEvent, AddedPvar

PAGE = Path(__file__).with_name("api.md")
# They have no public name, but public functions return them.
RETURNED = (Comparison, Tuning, Site, PathFrame, AddedCvar, AddedPvar, AddedEvent)
INTRODUCTION = """\
<!-- Built from the docstrings by `make docs`. Edit those, not this page. -->
# API reference

[Python](python.md) lists the columns of each table, and [Tools](tools.md) and [MPI_T](mpit.md) have
examples. `**limits` stands for the keywords `ranks`, `start_ns`, `end_ns` and `region`."""


def signature(function):
    """The parameters and their defaults, without `self` and without annotations."""
    whole = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in whole.parameters.values()]
    return inspect.Signature([each for each in bare if each.name != "self"])


def members(kind):
    """The public attributes of a class, apart from those of a base class that is public itself."""
    if issubclass(kind, enum.Enum):
        return list(kind.__members__)
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind) if field.name[0] != "_"]
    else:
        names = list(getattr(kind, "_fields", ()))
    public = [getattr(module, name) for module in (mpiscope, mpit) for name in module.__all__]
    own = set()
    for each in kind.__mro__:
        if not each.__module__.startswith("mpiscope") or (each is not kind and each in public):
            break
        own |= {*vars(each), *re.findall(r"self\.(\w+)(?=[\w., ]* = )", inspect.getsource(each))}
    return names + sorted(name for name in own - set(names) if not name.startswith("_"))


def docstring(name, thing):
    """As Markdown: each entry of an `Args:` section becomes an item of a list."""
    text = (
        inspect.getdoc(thing) if inspect.isclass(thing) else inspect.cleandoc(thing.__doc__ or "")
    )
    # Dataclasses and named tuples that have none are given their signature.
    if not text or text.startswith(f"{name.rpartition('.')[2]}("):
        raise ValueError(f"{name} is public, and has no docstring")
    text, _, arguments = text.partition("\nArgs:\n")
    items = re.sub(r"^ {4}(\w+): ", r"- `\1`: ", arguments, flags=re.MULTILINE)
    return "\n".join([text, re.sub(r"^ {8}", "  ", items, flags=re.MULTILINE)]).strip()


def sections(name, thing, level):
    """The paragraphs on a function, a property or a class with its members."""
    yield f"{'#' * level} `{name}`"
    if inspect.isfunction(thing):
        yield f"```text\n{name}{signature(thing)}\n```"
    yield docstring(name, thing)
    if not inspect.isclass(thing):
        return
    if bases := [
        base for base in thing.__bases__ if issubclass(base, Exception | mpiscope.Recording)
    ]:
        yield f"A subclass of {' and '.join(f'`{base.__name__}`' for base in bases)}."
    found = {member: inspect.getattr_static(thing, member, None) for member in members(thing)}
    documented = [
        m for m in found if inspect.isfunction(found[m]) or isinstance(found[m], property)
    ]
    if attributes := [f"`{member}`" for member in found if member not in documented]:
        yield f"Attributes: {', '.join(attributes)}."
    for member in documented:
        yield from sections(f"{thing.__name__}.{member}", found[member], level + 1)


def page():
    paragraphs = [INTRODUCTION]
    for module in (mpiscope, mpit):
        paragraphs.append(f"## {module.__name__}")
        things = {name: getattr(module, name) for name in module.__all__}
        for name in sorted(things, key=lambda name: inspect.isclass(things[name])):
            paragraphs += sections(f"{module.__name__}.{name}", things[name], 3)
    paragraphs.append("## Objects that functions return")
    for kind in RETURNED:
        paragraphs += sections(kind.__name__, kind, 3)
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
