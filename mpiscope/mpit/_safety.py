"""The safety levels of event callbacks."""

from enum import IntEnum

from mpiscope.mpit._errors import InvalidValueError, UnsafeError


class Safety(IntEnum):
    """What a callback promises, or what the context of an event demands. Each level also serves
    those below it."""

    NONE = 0
    MPI_RESTRICTED = 1
    THREAD_SAFE = 2
    ASYNC_SIGNAL_SAFE = 3


def level(safety: object) -> Safety:
    """A level, from itself or its name in any case."""
    if isinstance(safety, Safety):
        return safety
    name = safety.upper().removeprefix("MPI_T_CB_REQUIRE_") if isinstance(safety, str) else ""
    if name not in Safety.__members__:
        names = ", ".join(member.name.lower() for member in Safety)
        raise InvalidValueError(f"A safety level is one of {names}, not {safety!r}.")
    return Safety[name]


def python_level(safety: object) -> Safety:
    """A level that a Python function can keep."""
    if (found := level(safety)) is Safety.ASYNC_SIGNAL_SAFE:
        raise UnsafeError(
            "A Python callback takes the GIL and allocates memory, so it cannot be "
            "ASYNC_SIGNAL_SAFE. Use THREAD_SAFE, or write the callback in C."
        )
    return found
