"""The safety levels of event callbacks."""

from enum import IntEnum

from mpiscope.mpit._errors import InvalidValueError, UnsafeError


class Safety(IntEnum):
    """What a callback promises, or what an event demands. A level also serves those below it.

    - `NONE`: the callback may do anything.
    - `MPI_RESTRICTED`: it calls only the few MPI_T functions that the standard lists for it.
    - `THREAD_SAFE`: it may also be run by any thread, and by several at once.
    - `ASYNC_SIGNAL_SAFE`: it may also run in a signal handler, which Python code never can.
    """

    NONE = 0
    MPI_RESTRICTED = 1
    THREAD_SAFE = 2
    ASYNC_SIGNAL_SAFE = 3


def parse_safety(safety: object) -> Safety:
    """The level that is given as a `Safety`, or by its name in any case."""
    if isinstance(safety, Safety):
        return safety
    name = safety.upper().removeprefix("MPI_T_CB_REQUIRE_") if isinstance(safety, str) else ""
    if name not in Safety.__members__:
        names = ", ".join(member.name.lower() for member in Safety)
        raise InvalidValueError(f"A safety level is one of {names}, not {safety!r}.")
    return Safety[name]


def python_safety(safety: object) -> Safety:
    """As `parse_safety`, but refuses the one that a Python callback cannot promise."""
    if (found := parse_safety(safety)) is Safety.ASYNC_SIGNAL_SAFE:
        raise UnsafeError(
            "A Python callback takes the GIL and allocates memory, so it cannot be "
            "ASYNC_SIGNAL_SAFE. Use THREAD_SAFE, or write the callback in C."
        )
    return found
