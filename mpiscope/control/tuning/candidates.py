"""Which settings are worth a trial, and what each library needs before it heeds them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mpiscope._errors import Error
from mpiscope.control.tuning.profile import Profile, Traffic
from mpiscope.mpit._errors import unknown_name
from mpiscope.mpit._values import spell

# What the user names: cvars with their values, or with None for all their choices.
Named = Mapping[str, Sequence[str | float] | None]

# Calls that take less of the time than this cannot gain enough to be measured.
LEAST_SHARE = 0.03

# The cvars that choose a collective's algorithm. Open MPI has a component for the nonblocking ones.
_ALGORITHMS = {
    "Open MPI": ("coll_tuned_{name}_algorithm", "coll_libnbc_{name}_algorithm"),
    "MPICH": ("MPIR_CVAR_{NAME}_INTRA_ALGORITHM",),
    "Intel MPI": ("MPIR_CVAR_USE_{NAME}",),
}
# The sizes from which messages wait for their receiver: within a node, and between nodes.
_EAGER_LIMITS = {
    "Open MPI": (("btl_sm_eager_limit", "btl_vader_eager_limit"), ("btl_tcp_eager_limit",)),
    "MPICH": (("MPIR_CVAR_CH4_IPC_CMA_P2P_THRESHOLD",), ("MPIR_CVAR_CH4_OFI_EAGER_THRESHOLD",)),
    "Intel MPI": (("MPIR_CVAR_INTEL_SHM_EAGER_THRESHOLD",), ()),
}
# Some algorithms split the data to save bandwidth, and others send more of it to save rounds.
_SPLITS = re.compile(r"rabenseifner|segmented_ring|scatter_\w*gather|pipeline|split_binary")
_SMALL_BYTES, _LARGE_BYTES = 256, 256 << 10
# A limit is near the sizes within this factor of it. Nothing is gained outside these bounds.
_NEAR, _LEAST_LIMIT, _MOST_LIMIT = 16, 512, 512 << 10
# A limit counts the message's header too.
_HEADER_BYTES = 128
_REDUCES = re.compile(r"(?i)reduce|scan")


class Setting(NamedTuple):
    name: str
    value: str
    # The other cvars on which it depends, with their values.
    switches: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Candidates:
    """The settings to try for one cvar."""

    name: str
    settings: tuple[Setting, ...]
    needs_launch: bool = True


def assignments(settings: Iterable[Setting]) -> dict[str, str]:
    """The settings with their switches. One that is itself being tuned keeps its own value."""
    listed = list(settings)
    switches = dict(switch for each in listed for switch in each.switches)
    return switches | {each.name: each.value for each in listed}


def changes_rounding(name: str) -> bool:
    return bool(_REDUCES.search(name))


def check_named(cvars: object) -> Named | None:
    """The `cvars` of `Scope.tune` in one form. Its names are checked later, against the catalog."""
    if cvars is None:
        return None
    if isinstance(cvars, list | tuple) and all(isinstance(name, str) for name in cvars):
        cvars = dict.fromkeys(cvars)
    if not isinstance(cvars, Mapping) or not cvars:
        raise Error(
            'cvars must name at least one cvar to try, as in {"NAME": [1, 2, 4]}, or ["NAME"] for '
            f"all its choices, not {cvars!r:.80}."
        )
    named: dict[str, list[str | float] | None] = {}
    for name, values in cvars.items():
        is_many = isinstance(values, Iterable) and not isinstance(values, str | bytes)
        listed = [getattr(v, "tolist", lambda v=v: v)() for v in values] if is_many else []
        is_plain = all(isinstance(v, str | int | float) and "\0" not in str(v) for v in listed)
        if not isinstance(name, str) or not (values is None or (listed and is_plain)):
            raise Error(
                f"The values to try for {name} must be a list of numbers or texts, "
                f"not {values!r:.80}."
            )
        named[name] = listed or None
    return named


def choose(profile: Profile, named: Named | None) -> list[Candidates]:
    """Those that the user has named, or else those that can matter, the most promising first."""
    if named is None:
        found = sorted(_from_profile(profile), key=lambda each: -each[0])
        values = {name: listed for _, name, listed in found}
    else:
        values = {name: _named_values(profile, name, given) for name, given in named.items()}
    chosen = []
    for name, listed in values.items():
        settings = [Setting(name, v, _switches(profile, name, v)) for v in dict.fromkeys(listed)]
        if others := tuple(each for each in settings if not _is_in_force(profile, each)):
            chosen.append(Candidates(name, others))
    return chosen


def _is_in_force(profile: Profile, setting: Setting) -> bool:
    return all(profile.value(name) == value for name, value in assignments([setting]).items())


def _named_values(profile: Profile, name: str, given: Sequence[str | float] | None) -> list[str]:
    if name not in profile.cvars:
        raise unknown_name("cvar", name, profile.cvars)
    if given is not None:
        return [spell(value) for value in given]
    if choices := _choices(profile, name):
        return choices
    raise Error(f"{name} has no list of choices, so give the values to try.")


def _choices(profile: Profile, name: str) -> list[str]:
    row = profile.cvars[name]
    # Intel MPI numbers its algorithms, and 0 leaves the choice to it.
    presets = re.search(r"range: 0-(\d+)", row["description"] or "")
    if row["provider"] == "Intel MPI" and presets:
        return [str(n) for n in range(0 if row["value"] else 1, int(presets[1]) + 1)]
    return list(row["choices"] or ())


def _switches(profile: Profile, name: str, value: str) -> tuple[tuple[str, str], ...]:
    needed = {}
    if re.fullmatch(r"coll_tuned_\w+_algorithm\w*", name) and value != "ignore":
        needed["coll_tuned_use_dynamic_rules"] = "true"
    elif match := re.fullmatch(r"(MPIR_CVAR_\w+)_INTRA_ALGORITHM", name):
        # MPICH's own choice includes the algorithms of its device, which override the others.
        needed[f"{match[1]}_DEVICE_COLLECTIVE"] = "1" if value == "auto" else "0"
        if profile.value("MPIR_CVAR_DEVICE_COLLECTIVES") == "all":
            needed["MPIR_CVAR_DEVICE_COLLECTIVES"] = "percoll"
    elif match := re.fullmatch(r"(btl_[a-z]+)_eager_limit", name):
        fragment = f"{match[1]}_max_send_size"
        if value.isdecimal() and int(value) > int(profile.value(fragment) or value):
            needed[fragment] = value
    return tuple(pair for pair in needed.items() if pair[0] in profile.cvars)


def _from_profile(profile: Profile) -> Iterator[tuple[float, str, list[str]]]:
    """Cvars with their values, after the share of the time that they bear on."""
    if (vendor := profile.vendor) not in _ALGORITHMS:
        return
    costly = {n: each for n, each in profile.collectives.items() if each.share >= LEAST_SHARE}
    for collective, calls in costly.items():
        names = (p.format(name=collective, NAME=collective.upper()) for p in _ALGORITHMS[vendor])
        for name in filter(profile.cvars.__contains__, names):
            choices = _choices(profile, name)
            yield calls.share, name, [each for each in choices if _suits(each, calls, profile)]
    senders = [each for each in (profile.messages, *costly.values()) if each.share >= LEAST_SHARE]
    within, between = _EAGER_LIMITS[vendor]
    for spellings in [within] * (profile.ranks > profile.hosts) + [between] * (profile.hosts > 1):
        # Open MPI 5 keeps its transport's old name as an alias.
        if limit := next(filter(profile.cvars.__contains__, spellings), None):
            now = profile.value(limit) or ""
            sizes = [size for each in senders for size in each.sizes]
            values = _limits_near(sizes, int(now) if now.isdecimal() else None)
            yield profile.messages.share, limit, [str(value) for value in values]


def _suits(algorithm: str, calls: Traffic, profile: Profile) -> bool:
    # These are for two ranks, and for GPUs.
    if (algorithm == "two_proc" and profile.ranks != 2) or algorithm == "ccl":
        return False
    if _SPLITS.search(algorithm):
        return max(calls.sizes) > _SMALL_BYTES
    return "bruck" not in algorithm or min(calls.sizes) < _LARGE_BYTES


def _limits_near(sizes: Iterable[int], limit: int | None) -> list[int]:
    """Limits that put a size on the other side. None is a limit that the library does not tell."""
    found = set()
    for size in sizes:
        if limit is None or limit <= size + _HEADER_BYTES <= limit * _NEAR:
            found.add(1 << (size + _HEADER_BYTES).bit_length())
        if limit is None or size + _HEADER_BYTES < limit <= size * _NEAR:
            found.add((1 << size.bit_length()) // 4)
    return sorted(each for each in found if _LEAST_LIMIT <= each <= _MOST_LIMIT)
