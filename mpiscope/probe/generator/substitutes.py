"""The C text of what stands in for the library's functions in a run with reserved ranks."""

from mpiscope.probe.generator.standard import Function

_SUBSTITUTE = """
static __attribute__((cold)) {returns} substitute_{name}({parameters}) {{
    lock_library();
    {returns} returned = UNCHANGED({name})({arguments});
    unlock_library();
    return returned;
}}
"""

# MPI_Abort must end the reserved ranks too, and the world keeps its Fortran handle. The rest take
# no communicator, and are safe on any thread.
_UNCHANGED = ("Abort", "Comm_c2f", "Comm_toint", "Pcontrol", "Wtime", "Wtick")


def _substitute(function: Function) -> str:
    arguments = (
        f"substituted({each.name})" if each.type == "MPI_Comm" else each.name
        for each in function.parameters
    )
    return _SUBSTITUTE.format(
        name=function.name,
        returns=function.returns,
        parameters=", ".join(each.declaration for each in function.parameters) or "void",
        arguments=", ".join(arguments),
    )


def source(functions: list[Function]) -> str:
    changed = [function for function in functions if function.name not in _UNCHANGED]
    return "".join(
        [
            '#include "reserve/library.h"\n',
            *map(_substitute, changed),
            "\nany_function *const substitutes[FN_COUNT] = {\n",
            *(f"    [FN_{f.name}] = (any_function *)substitute_{f.name},\n" for f in changed),
            "};\n",
        ]
    )
