"""Lists MPI_T's variables and events as rows of the table `catalog`."""

from ctypes import byref, c_int

from mpiscope import mpit
from mpiscope.mpit._categories import member_indices
from mpiscope.mpit._library import Library
from mpiscope.rank.core import Probe
from mpiscope.recording import Row

Item = mpit.Cvar | mpit.Pvar | mpit.Event


class Catalog:
    def __init__(self, probe: Probe, library: Library) -> None:
        self._probe, self._library = probe, library
        self._version: tuple[int, ...] = ()
        self._sent: set[str] = set()

    def read_if_changed(self) -> list[mpit.Cvar] | None:
        """Reports what is new. If anything is new or gone, returns the cvars."""
        library, changes = self._library, c_int()
        library.call("category_changed", byref(changes))
        version = (changes.value, *map(library.count, ("cvar", "pvar", "event")))
        if version == self._version:
            return None
        self._version = version
        cvars = mpit.cvars()
        items: list[Item] = [*cvars, *mpit.pvars(), *mpit.events()]
        if self._probe.rank != 0:
            # The library's are the same on every rank. A tool may be on some only.
            items = [item for item in items if item.provider not in (library.vendor, "recorder")]
        new = {repr(row): row for row in rows(library, items)}
        self._probe.rows("catalog", [row for key, row in new.items() if key not in self._sent])
        self._sent.update(new)
        return cvars


def rows(library: Library, items: list[Item]) -> list[Row]:
    categories = {
        (kind, index): category.name
        for category in (mpit.categories() if items else ())
        for kind in ("cvar", "pvar", "event")
        for index in member_indices(library, category.index, f"{kind}s")
    }
    return [_row(item, categories) for item in items]


def _row(item: Item, categories: dict[tuple[str, int], str]) -> Row:
    kind = type(item).__name__.lower()
    if isinstance(item, mpit.Event):
        datatype = ", ".join(f"{name}: {datatype}" for name, datatype in item.fields.items())
    else:
        datatype = item.datatype
    return {
        "kind": kind,
        "name": item.name,
        "var_class": item.var_class if isinstance(item, mpit.Pvar) else None,
        "datatype": datatype,
        "scope": item.scope if isinstance(item, mpit.Cvar) else None,
        "choices": None if isinstance(item, mpit.Event) else list(item.choices) or None,
        "binding": item.binding,
        "category": categories.get((kind, item.index)),
        "provider": item.provider,
        "description": item.description,
    }
