"""The C text of the segment's layout."""

from enum import IntEnum, IntFlag

from mpiscope.probe import layout
from mpiscope.recording.codes import PERSISTENT_TAG_STEP, Cause, Flag, Op, Problem


def _member(field: layout.Field) -> str:
    name, kind = field[:2]
    length = f"[{field[2]}]" if len(field) > 2 else ""
    if kind in layout.STRUCTURES:
        return f"    struct {kind} {name}{length};\n"
    return f"    {'u' if kind[0] == 'u' else ''}int{8 * int(kind[1:])}_t {name}{length};\n"


def _structure(name: str) -> str:
    members = "".join(map(_member, layout.STRUCTURES[name]))
    return (
        f"struct {name} {{\n{members}}};\n"
        f'_Static_assert(sizeof(struct {name}) == {layout.size_of(name)}, "{name} has padding");\n'
    )


def _enum(codes: type[IntEnum] | type[IntFlag]) -> str:
    prefix = codes.__name__.upper()
    return "enum { " + ", ".join(f"{prefix}_{code.name} = {code.value}" for code in codes) + " };\n"


def header() -> str:
    constants = {name: value for name, value in vars(layout).items() if type(value) is int}
    return "".join(
        [
            "#pragma once\n#include <stdint.h>\n",
            *(f"#define SEGMENT_{name} UINT64_C({value})\n" for name, value in constants.items()),
            f"#define PERSISTENT_TAG_STEP {PERSISTENT_TAG_STEP}\n",
            *(_enum(Op), _enum(Flag), _enum(layout.Phase), _enum(layout.Lost)),
            *map(_enum, (layout.Message, layout.State, layout.Kind, Problem, Cause)),
            *map(_structure, layout.STRUCTURES),
        ]
    )
