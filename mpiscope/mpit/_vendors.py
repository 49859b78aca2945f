"""What mpiscope knows about each MPI library's variables that MPI_T does not say."""

import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase

from mpiscope.mpit._safety import Safety
from mpiscope.probe.vendor_rules import SAFE_PVARS

VENDORS = ("Open MPI", "MPICH", "Intel MPI")

_PER_PEER = re.compile(r"pml_ob1_\w+_length|(pml|osc|coll)_monitoring_messages_\w+")
_CHOICE = re.compile(r"^(\w+)\s+- ", re.MULTILINE)
_AMOUNT_NAME = re.compile(r"(?i)(^|_)(size|sz|kval|threshold|count|num|max|limit|timeout)(_|$)")
_SWITCH_NAME = re.compile(r"(?i)(^|_)((en|dis)able|use|skip|force|by_block|\w*dump)(_|$)")
_SWITCH_TEXT = re.compile(r"(?i)\b(true|false|enable[sd]?|disable|whether|if on|if set(?=,))\b")
_ALIAS = re.compile(r"@Alias:# (\w+)")


def is_safe(provider: str, pvar: str, binding: str) -> bool:
    """Whether a handle is known not to crash or disturb others. That holds for all of a tool's."""
    return provider not in VENDORS or any(
        vendor == provider and fnmatchcase(pvar, pattern) and (may_be_bound or binding == "none")
        for vendor, pattern, may_be_bound in SAFE_PVARS
    )


def least_demand(provider: str) -> Safety:
    """What each of a library's events is known to demand of a callback."""
    return Safety.MPI_RESTRICTED if provider == "MPICH" else Safety.NONE


def is_per_peer(vendor: str, pvar: str) -> bool:
    """Whether element i is about rank i of the communicator."""
    return vendor == "Open MPI" and bool(_PER_PEER.fullmatch(pvar))


def stop_affects_all_handles(vendor: str, pvar: str) -> bool:
    """Whether stopping one handle would stop the counting behind every handle."""
    return vendor == "Open MPI" and "_monitoring_" in pvar


def described_choices(provider: str, datatype: str, description: str) -> dict[str, int]:
    """MPICH's enumerations are plain integers, with one line of the description for each."""
    if provider not in ("MPICH", "Intel MPI") or datatype != "MPI_INT":
        return {}
    names = _CHOICE.findall(description)
    if len(names) < 2 or any(name[0].isdigit() or name == "true" for name in names):
        return {}
    return {name: number for number, name in enumerate(names)}


def choice_style(cvar: str, datatype: str, choices: Mapping[str, int]) -> str:
    """The `Codec.style` of an enumeration. Open MPI also names bits, and points on a scale."""
    if cvar.endswith("verbose"):
        return "open"
    bits = all(number > 0 and number.bit_count() == 1 for number in choices.values())
    return "flags" if bits and (datatype == "MPI_UNSIGNED" or len(choices) > 2) else "closed"


def is_switch(cvar: str, description: str, choices: Mapping[str, int]) -> bool:
    """Whether an integer is on or off. MPI_T gives a switch the same type as a count."""
    if choices:
        return choices.keys() >= {"false", "true"} or choices.keys() >= {"off", "on"}
    says_so = _SWITCH_NAME.search(cvar) or _SWITCH_TEXT.search(description)
    return bool(says_so) and not _AMOUNT_NAME.search(cvar)


def environment_names(provider: str, cvar: str, description: str | None) -> tuple[str, ...]:
    """The environment variables that set a cvar at launch, strongest first."""
    if provider not in VENDORS:
        return (f"MPISCOPE_CVAR_{cvar}",)
    if provider == "Open MPI":
        return (f"OMPI_MCA_{cvar}",)
    # Intel MPI ignores the name of a cvar that has an alias.
    if provider == "Intel MPI" and (alias := _ALIAS.search(description or "")):
        return (alias[1],)
    short = cvar.removeprefix("MPIR_CVAR_")
    return (cvar,) if short == cvar else (cvar, f"MPIR_PARAM_{short}", f"MPICH_{short}")


def is_unused_copy(vendor: str, datatype: str) -> bool:
    """Whether MPI_T holds only a copy of the cvar's default, which the library never reads."""
    return vendor in ("MPICH", "Intel MPI") and datatype == "MPI_CHAR"


def caveat(vendor: str, cvar: str, datatype: str, read: Callable[[str], str | None]) -> str | None:
    """What else a write needs before it has an effect. `read` gives another cvar's text."""
    if vendor == "Open MPI" and re.fullmatch(r"coll_tuned_\w+_algorithm\w*", cvar):
        if read("coll_tuned_use_dynamic_rules") == "false":
            return (
                "It has no effect unless coll_tuned_use_dynamic_rules is true at launch, and then "
                "only on communicators made after the write."
            )
        return "It takes effect on communicators made after the write, such as comm.Dup()."
    if is_unused_copy(vendor, datatype):
        return f"{vendor} reads its string variables only at launch, so it needs a restart."
    if vendor != "Open MPI" and (match := re.fullmatch(r"(\w+)_INT(RA|ER)_ALGORITHM", cvar)):
        switch = f"{match[1]}_DEVICE_COLLECTIVE"
        mode = read("MPIR_CVAR_DEVICE_COLLECTIVES")
        if mode == "all":
            return "The device may override it unless MPIR_CVAR_DEVICE_COLLECTIVES is none."
        if mode != "none" and read(switch) == "1":
            return f"The device may override it unless {switch} is 0."
    return None
