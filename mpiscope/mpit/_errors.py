"""The exceptions and warnings of `mpiscope.mpit`."""

from collections.abc import Iterable

from mpiscope import _errors


class Error(_errors.Error):
    """An MPI_T call failed or was refused. `code` is the standard's name for the error, if any."""

    code: str | None = None


class UnknownNameError(Error, LookupError):
    """No variable, category or event has that name or index."""


class InvalidValueError(Error, ValueError):
    """A value or an object has the wrong type, range or length."""


class InvalidHandleError(Error):
    """A handle was used after it, its session or the object that it is bound to was freed."""


class ReadOnlyError(Error):
    """The variable can never be written or reset."""


class NotNowError(Error):
    """The variable cannot be written at this time."""


class NotSupportedError(Error):
    """The library or the variable does not offer this."""


class UnsafeError(Error):
    """The request may crash the process or disturb MPI_T's other users."""


class UnsafeWarning(UserWarning):
    """A pvar that is not known to be safe is being tried."""


class DropWarning(UserWarning):
    """No callback of a registration is safe enough for its events, so they will be dropped."""


_MEANINGS: dict[str, tuple[type[Error], str]] = {
    "MEMORY": (Error, "the library is out of memory"),
    "NOT_INITIALIZED": (Error, "other code has finalized MPI_T more often than it initialized it"),
    "CANNOT_INIT": (Error, "MPI_T cannot be initialized now"),
    "INVALID_INDEX": (UnknownNameError, "it does not exist, or no longer does"),
    "INVALID_ITEM": (UnknownNameError, "there is no such item"),
    "INVALID_NAME": (UnknownNameError, "there is no such name"),
    "INVALID_HANDLE": (InvalidHandleError, "the handle is not valid"),
    "INVALID_SESSION": (InvalidHandleError, "the session is not valid"),
    "OUT_OF_HANDLES": (Error, "there are no more handles; free some"),
    "OUT_OF_SESSIONS": (Error, "there are no more sessions; free some"),
    "CVAR_SET_NOT_NOW": (NotNowError, "it cannot be set now; set it at launch"),
    "CVAR_SET_NEVER": (ReadOnlyError, "it cannot be set while the program runs; set it at launch"),
    "PVAR_NO_STARTSTOP": (NotSupportedError, "it is continuous, so it cannot start or stop"),
    "PVAR_NO_WRITE": (ReadOnlyError, "it cannot be written or reset"),
    "PVAR_NO_ATOMIC": (NotSupportedError, "it cannot be read and reset in one step"),
    "INVALID": (InvalidValueError, "an argument or the value was refused"),
    "NOT_SUPPORTED": (NotSupportedError, "the library does not support it"),
    "NOT_ACCESSIBLE": (NotSupportedError, "it is not accessible now"),
}


def from_code(function: str, subject: str, code: str | int) -> Error:
    """The exception for an error that `function` returned, by its short name where it has one."""
    kind, meaning = _MEANINGS.get(str(code), (Error, f"the library returned error {code}"))
    error = kind(f"{function} failed{subject and f' on {subject}'}: {meaning}.")
    if isinstance(code, str):
        error.code = f"MPI_T_ERR_{code}"
    return error


def unknown_name(
    kind: str,
    name: str,
    known: Iterable[str],
    otherwise: str = "`mpiscope vars` lists those that exist.",
) -> UnknownNameError:
    """The exception for a name that is not among `known`. It suggests the nearest that are."""
    import difflib

    spellings = {other.lower(): other for other in known}
    wanted = name.lower()
    near = sorted((other for other in spellings if wanted and wanted in other), key=len)[:3]
    near += difflib.get_close_matches(wanted, spellings, n=3)
    if near:
        names = [spellings[other] for other in dict.fromkeys(near)]
        hint = f"Did you mean {' or '.join(names[:3])}?"
    elif spellings:
        hint = otherwise
    else:
        hint = "This process has none."
    error = UnknownNameError(f"There is no {kind} named {name!r}. {hint}")
    error.code = "MPI_T_ERR_INVALID_NAME"
    return error
