"""The public names are a promise. public_interface.txt lists them, so that a change is deliberate.

Run this file as a script to print the list anew.
"""

import inspect
import re
import runpy
from pathlib import Path

import typer.main

import mpiscope
from mpiscope import mpit
from mpiscope._recording import Limits
from mpiscope.cli.main import app

ROOT = Path(__file__).parents[2]
API = runpy.run_path(str(ROOT / "docs" / "build_api.py"))
RETURNED, members, signature = API["RETURNED"], API["members"], API["signature"]


def describe(name, thing):
    if not inspect.isclass(thing):
        yield f"{name}{signature(thing)}" if inspect.isfunction(thing) else name
        return
    bases = [base.__name__ for base in thing.__bases__]
    yield f"{name}: {', '.join(bases)}" if issubclass(thing, BaseException) else name
    for member in members(thing):
        yield from describe(f"{name}.{member}", inspect.getattr_static(thing, member, None))


def commands():
    """Each command's arguments and options."""
    return {
        name: [
            "/".join(each.opts) if each.param_type_name == "option" else f"<{each.name}>"
            for each in command.params
            if not each.hidden
        ]
        for name, command in sorted(typer.main.get_command(app).commands.items())
    }


def interface():
    for module in (mpiscope, mpit):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for kind in RETURNED:
        yield from describe(f"({kind.__name__})", kind)
    yield f"(**limits) {' '.join(Limits.__annotations__)}"
    for name, words in commands().items():
        yield " ".join(["$ mpiscope", name, *words])


def test_the_public_names_are_those_listed():
    listed = Path(__file__).with_name("public_interface.txt").read_text().splitlines()
    assert list(interface()) == listed


def test_the_reference_is_built_from_todays_docstrings():
    assert API["PAGE"].read_text("utf-8") == API["page"](), "run `make docs`"


def test_the_manual_names_every_function_keyword_and_option():
    pages = set((ROOT / "docs").glob("*.md")) - {API["PAGE"]}
    manual = " ".join(page.read_text("utf-8") for page in pages)
    classes = (mpiscope.Recording, mpiscope.Scope, mpiscope.Tool, mpiscope.Finding)
    names = {
        *mpiscope.__all__,
        *mpit.__all__,
        *(name for kind in classes for name in members(kind)),
        *list(signature(mpiscope.start).parameters)[1:],
        *signature(mpiscope.attach).parameters,
        *(w.split("/")[-1] for words in commands().values() for w in words if w.startswith("-")),
    }
    assert names - set(re.findall(r"(?:--?)[a-z][\w-]*|\w+", manual)) == set()


if __name__ == "__main__":
    print(*interface(), sep="\n")
