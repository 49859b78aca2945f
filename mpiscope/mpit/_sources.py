"""The sources of events."""

from ctypes import byref, c_int, c_longlong
from dataclasses import dataclass, field

from mpiscope.mpit._library import DESCRIPTION_BYTES, NAME_BYTES, Library, StringOut, library


@dataclass(frozen=True)
class Source:
    """A source of events, which has a clock of its own.

    - `name`, `description`, `index`: as MPI_T lists it.
    - `ordered`: whether its events are delivered in the order of their timestamps.
    - `ticks_per_second`, `max_ticks`: its clock's rate, and the value after which it wraps round.
    - `provider`: the library's vendor, or the tool that added it.
    """

    name: str
    index: int = field(repr=False)
    ordered: bool
    ticks_per_second: int = field(repr=False)
    max_ticks: int = field(repr=False)
    provider: str
    description: str = field(repr=False)

    def ticks(self) -> int:
        """Returns the present time on this source's clock."""
        now = c_longlong()
        library().call("source_get_timestamp", self.index, byref(now), on=self.name)
        return now.value


def describe_source(library: Library, index: int) -> Source:
    name, description = StringOut(NAME_BYTES), StringOut(DESCRIPTION_BYTES)
    unordered, per_second, most = c_int(), c_longlong(), c_longlong()
    library.call(
        "source_get_info",
        *(index, *name.args, *description.args, byref(unordered), byref(per_second), byref(most)),
        None,
    )
    return Source(
        name=str(name),
        index=index,
        ordered=not unordered,
        ticks_per_second=per_second.value,
        max_ticks=most.value,
        provider=library.added_by("source", index) or library.vendor,
        description=str(description),
    )


def sources() -> list[Source]:
    """Lists the sources of events."""
    return library().listed("source", describe_source)
