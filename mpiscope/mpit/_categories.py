"""Categories of variables and events."""

from collections.abc import Callable
from ctypes import byref, c_int
from dataclasses import dataclass, field
from typing import TypeVar

from mpiscope.mpit import _cvars, _events, _pvars
from mpiscope.mpit._library import DESCRIPTION_BYTES, NAME_BYTES, Library, StringOut, library

T = TypeVar("T")


@dataclass(frozen=True)
class Category:
    """A named group of variables, events and further categories.

    - `name`, `description`, `index`: as MPI_T lists it.
    - `provider`: the library's vendor, or the tool that added it.
    """

    name: str
    index: int = field(repr=False)
    provider: str
    description: str = field(repr=False)

    def cvars(self) -> list[_cvars.Cvar]:
        """Lists its control variables."""
        return self._members("cvars", _cvars.describe)

    def pvars(self) -> list[_pvars.Pvar]:
        """Lists its performance variables."""
        return self._members("pvars", _pvars.describe)

    def events(self) -> list[_events.Event]:
        """Lists its types of events."""
        return self._members("events", _events.describe)

    def categories(self) -> list["Category"]:
        """Lists the categories directly below it."""
        return self._members("categories", describe)

    def _members(self, kind: str, describe: Callable[[Library, int], T]) -> list[T]:
        return library().describe_each(member_indices(library(), self.index, kind), describe)


def _info(library: Library, index: int) -> tuple[str, str, dict[str, c_int]]:
    name, description = StringOut(NAME_BYTES), StringOut(DESCRIPTION_BYTES)
    counts = {kind: c_int() for kind in ("cvars", "pvars", "categories")}
    library.call(
        "category_get_info", index, *name.args, *description.args, *map(byref, counts.values())
    )
    return str(name), str(description), counts


def member_indices(library: Library, index: int, kind: str) -> list[int]:
    """The indices of a category's "cvars", "pvars", "events" or "categories"."""
    count = c_int()
    if kind != "events":
        count = _info(library, index)[2][kind]
    elif library.count("event"):
        library.call("category_get_num_events", index, byref(count))
    indices = (c_int * count.value)()
    if count.value:
        library.call(f"category_get_{kind}", index, count, indices)
    return list(indices)


def describe(library: Library, index: int) -> Category:
    name, description, _ = _info(library, index)
    return Category(name, index, library.added_by("category", index) or library.vendor, description)


def categories() -> list[Category]:
    """Lists all categories, at every depth."""
    return library().listed("category", describe)


def category(name: str) -> Category:
    """Returns the category with this name, or raises `UnknownNameError`."""
    return library().find("category", name, describe)
