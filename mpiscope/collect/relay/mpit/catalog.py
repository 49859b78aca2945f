"""The variables and events of one rank, described as `mpiscope.mpit` would describe them."""

import functools
from collections.abc import Iterable
from typing import Any

from mpiscope import mpit
from mpiscope.mpit import _abi, _vendors
from mpiscope.mpit._errors import Error, from_code
from mpiscope.protocol.executor import CatalogNote, Entry
from mpiscope.recording import Row

Item = mpit.Cvar | mpit.Pvar | mpit.Event


class Catalog:
    """Each list is by index."""

    def __init__(self, abi: str, vendor: str) -> None:
        self._abi, self.vendor = abi, vendor
        self.cvars: dict[int, mpit.Cvar] = {}
        self.pvars: dict[int, mpit.Pvar] = {}
        self.events: dict[int, mpit.Event] = {}
        self.sources: dict[int, str] = {}
        # The last occurrences of an event may come after its tool has gone.
        self.events_ever: dict[int, mpit.Event] = {}
        # How many elements each cvar has.
        self.counts: dict[int, int] = {}

    def update(self, note: CatalogNote, with_common: bool) -> list[Row]:
        """Gives the new rows of `catalog`. One rank reports what all of them have in common."""
        for kind, index in note.gone:
            getattr(self, f"{kind}s").pop(index, None)
        items = []
        for entry in note.added:
            if entry.kind == "source":
                self.sources[entry.index] = entry.name
                continue
            item = getattr(self, f"{entry.kind}s")[entry.index] = _item(
                entry, self._abi, self.vendor
            )
            if entry.kind == "cvar":
                self.counts[entry.index] = entry.count
            if with_common or entry.tool not in (None, "recorder"):
                items.append(item)
        self.events_ever |= self.events
        members = (
            (kind, index, category.name)
            for category in (note.categories if items else ())
            for kind in ("cvar", "pvar", "event")
            for index in getattr(category, f"{kind}s")
        )
        return catalog_rows(items, members)

    def failure(self, function: str, code: int, subject: str) -> Error:
        """The exception for an error that MPI_T_`function` has returned in the rank."""
        return from_code(f"MPI_T_{function}", subject, _abi.ABIS[self._abi].errors.get(code, code))


# A node's ranks list the same thousand or so entries, and then share them.
@functools.lru_cache(maxsize=4096)
def _item(entry: Entry, abi_name: str, vendor: str) -> Item:
    abi, provider = _abi.ABIS[abi_name], entry.tool or vendor
    binding = _abi.named(_abi.BINDINGS, abi.first_binding, entry.binding)
    datatypes = [_datatype(each) for each in entry.datatypes]
    choices = {choice.name: choice.number for choice in entry.choices}
    common: dict[str, Any] = {
        "name": entry.name,
        "index": entry.index,
        "binding": binding,
        "verbosity": "",
        "provider": provider,
        "description": entry.description,
    }
    if entry.kind == "cvar":
        scope = _abi.named(_abi.SCOPES, abi.first_scope, entry.quality)
        choices = choices or _vendors.described_choices(provider, datatypes[0], entry.description)
        return mpit.Cvar(datatype=datatypes[0], scope=scope, choices=choices, **common)
    if entry.kind == "pvar":
        return mpit.Pvar(
            var_class=_abi.named(_abi.CLASSES, abi.first_class, entry.quality),
            datatype=datatypes[0],
            choices=choices,
            safe=_vendors.is_safe(provider, entry.name, binding),
            # These are about starting, stopping and resetting a handle, which a relay never does.
            readonly=True,
            continuous=True,
            atomic=False,
            **common,
        )
    names = {number: field for field, number in choices.items()}
    fields = {names.get(element, str(element)): each for element, each in enumerate(datatypes)}
    demands = mpit.Safety(max(entry.quality, _vendors.least_demand(provider)))
    return mpit.Event(fields=fields, demands=demands, **common)


def _datatype(name: str) -> str:
    name = name.replace("LONG_LONG_INT", "LONG_LONG")
    return name if name in _abi.DATATYPES else "unknown"


def catalog_rows(items: Iterable[Item], members: Iterable[tuple[str, int, str]]) -> list[Row]:
    """`members` has the kind, the index and the category of those items that are in one."""
    categories = {(kind, index): category for kind, index, category in members}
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
