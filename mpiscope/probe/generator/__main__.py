"""Writes the generated files. Usage: python -m mpiscope.probe.generator DIRECTORY"""

import json
import sys
from pathlib import Path

from mpiscope.probe.generator import rules, standard, structures, substitutes, wrappers
from mpiscope.probe.generator.roles import role_of


def _describe(number: int, function: standard.Function) -> dict[str, object]:
    role = role_of(function)
    return {
        "function": number,
        "symbol": f"MPI_{function.name}",
        "name": f"MPI_{function.base}",
        "family": role.family,
        "timed": role.timed,
        "parameters": [(each.name, each.type) for each in function.parameters],
    }


def main(directory: Path) -> None:
    functions = standard.functions()
    if len({function.key for function in functions}) != len(functions):
        raise SystemExit("Two functions share a key in the tool header.")
    files = {
        "segment_layout.h": structures.header(),
        "vendor_rules.h": rules.header(),
        "function_numbers.h": wrappers.numbers(functions),
        "function_types.h": wrappers.types(functions),
        "wrappers.c": wrappers.source(functions),
        "substitutes.c": substitutes.source(functions),
        "mpiscope_keys.h": wrappers.tool_keys(functions),
        "functions.json": json.dumps([_describe(*pair) for pair in enumerate(functions)]),
    }
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (directory / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
