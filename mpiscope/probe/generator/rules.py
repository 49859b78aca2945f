"""The C text of vendor_rules.py."""

from mpiscope.probe import vendor_rules

_VENDORS = {"MPICH": "VENDOR_MPICH", "Open MPI": "VENDOR_OPEN_MPI", "Intel MPI": "VENDOR_INTEL"}


def header() -> str:
    safe = "".join(
        f'    {{"{pattern}", {_VENDORS[vendor]}, {int(may_be_bound)}}},\n'
        for vendor, pattern, may_be_bound in vendor_rules.SAFE_PVARS
    )
    dangling = "".join(f'"{name}", ' for name in vendor_rules.DANGLING_IN_OPEN_MPI)
    unloadable = "".join(
        f'    {{"{pattern}", "{symbol}"}},\n'
        for pattern, symbol in vendor_rules.UNLOADABLE_IN_OPEN_MPI.items()
    )
    return f"""#pragma once
static const struct safe_pvars {{
    const char *pattern;
    enum vendor vendor;
    bool may_be_bound;
}} safe_pvars[] = {{
{safe}    {{NULL}}}};
static const char *const dangling_in_open_mpi[] = {{{dangling}NULL}};
static const struct unloadable {{
    const char *pattern, *symbol;
}} unloadable_in_open_mpi[] = {{
{unloadable}    {{NULL}}}};
"""
