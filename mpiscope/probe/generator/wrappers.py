"""The C text of the wrappers, and of the table that describes the functions."""

from mpiscope.probe.generator import checks, widths
from mpiscope.probe.generator.roles import role_of
from mpiscope.probe.generator.standard import Function, Parameter
from mpiscope.recording.codes import FAMILIES

_STEP = """
static __attribute__((noinline)) {returns} {step}_{name}({parameters}) {{
    struct step step;
    {returns} returned;
    enter_layer(&step, FN_{name});
    if (step.tool != NULL)
        returned = ((hook_{name} *)step.function)({tool_arguments});
    else if (step.function != NULL)
        returned = ((type_{name} *)step.function)({arguments});
    else
        returned = {generic};
    leave_layer(&step);
    return returned;
}}
"""

# Only functions that programs call at high rates get a fast step down the tool stack: for all of
# them it would double the time that the build takes.
_FAST_STEP_FAMILIES = ("send", "receive", "completion", "collective", "one_sided")

_FAST_STEP = """
static __attribute__((noinline)) {returns} next_{name}({parameters}) {{
    struct fast_step fast = begin_fast_step(FN_{name});
    if (fast.thread == NULL)
        return step_{name}({arguments});
    {returns} returned = fast.tool != NULL
        ? ((hook_{name} *)fast.tool->hooks[FN_{name}])({fast_arguments})
        : REAL({name})({arguments});
    end_fast_step(fast);
    return returned;
}}
"""

_INVOKE = """
static word invoke_{name}(const word *words) {{
    (void)words;
    return (word)next_{name}({from_words});
}}
"""

_FORWARD = "has_layers(thread, FN_{name}) ? next_{name}({arguments}) : REAL({name})({arguments})"

# In these the recorder reads the clock early, and is inlined but for what is marked RARE.
_HOTTEST = ("Send", "Recv", "Isend", "Irecv", "Wait", "Waitall", "Allreduce", "Bcast")
# Also inlined, because mpi4py calls them inside many of its methods.
_BUSY_QUERIES = (
    "Type_get_extent",
    "Type_get_extent_x",
    "Comm_test_inter",
    "Comm_rank",
    "Comm_size",
)
# These take microseconds at the least, so they are compiled for size, which shortens the build.
_SLOW_FAMILIES = ("communicator", "io")

_TIMED = """
static {attribute}{returns} entry_{name}({parameters}) {{
    struct call call;
    struct thread *thread =
        begin_call(&call, FN_{name}, __builtin_return_address(0), WRAPPER_FRAME(), {early});
    if (thread == NULL)
        return next_{name}({arguments});
    {keep_arguments};
    {before};
    {checks_before};
    start_clock(&call);
    {returns} returned = {forward};
    if (stop_clock(&call, returned)) {{
        {after};
        {checks_after};
        end_call(&call);
        {last};
    }}
    return returned;
}}
"""

_COUNTED = """
static {attribute}{returns} entry_{name}({parameters}) {{
    struct thread *thread = count_call(FN_{name}, __builtin_return_address(0), WRAPPER_FRAME());
    if (thread == NULL)
        return next_{name}({arguments});
    {keep_arguments};
    {checks_before};
    {returns} returned = {forward};
    end_query(thread, {error});
    return returned;
}}
"""

_TYPES = """typedef {returns} type_{name}({parameters});
typedef {returns} hook_{name}({tool_parameters});
"""

_ROW = """    {{"MPI_{name}", {key}, FN_{base}, {other_form}, FAMILY_{family}, {count}, {rules},
     (any_function *)entry_{name}, (any_function *)next_{name}, {invoke},
     (const struct argument[]){{{arguments}}}}},
"""

# Profilers pass labels after MPI_Pcontrol's level. They are passed on as further arguments.
_EXTRAS = tuple(Parameter(f"extra{i}", "void*", f"void* extra{i}", False) for i in range(4))


def _fields(function: Function) -> dict[str, str]:
    parameters = function.parameters + (_EXTRAS if function.name == "Pcontrol" else ())
    names = [each.name for each in parameters]
    declarations = [each.declaration for each in parameters]
    words = ", ".join(f"(word){name}" for name in names) or "0"
    return {
        "name": function.name,
        "returns": function.returns,
        "parameters": ", ".join(declarations) or "void",
        "tool_parameters": ", ".join(["struct mpiscope_tool *tool", *declarations]),
        "arguments": ", ".join(names),
        "tool_arguments": ", ".join(["step.tool", *names]),
        "fast_arguments": ", ".join(["fast.tool", *names]),
        "from_words": ", ".join(f"({each.type})words[{i}]" for i, each in enumerate(parameters)),
        "generic": "0"
        if function.returns == "double"
        else f"({function.returns})run_generic_layer(&step, (word[]){{{words}}})",
    }


def _wrapper(function: Function) -> str:
    role, fields = role_of(function), _fields(function)
    is_fast = role.family in _FAST_STEP_FAMILIES and not function.base.endswith("_init")
    inlined = function.base in _HOTTEST or function.base in _BUSY_QUERIES
    attribute = "flatten" if inlined else "cold" if role.family in _SLOW_FAMILIES else None
    fields["attribute"] = f"__attribute__(({attribute})) " if attribute else ""
    fields["early"] = "true" if function.base in _HOTTEST else "false"
    fields["step"] = "step" if is_fast else "next"
    templates = [_STEP, _FAST_STEP if is_fast else "", _TIMED if role.timed else _COUNTED]
    if function.returns != "double":
        templates.append(_INVOKE)
    forward = _FORWARD.format(**fields)
    stores = (f"kept[{index}] = (word){name}" for index, name in enumerate(function.names))
    fields["keep_arguments"] = "; ".join(
        ["int64_t *kept UNUSED = thread->area->arguments.words", *stores]
    )
    fields["checks_before"], fields["checks_after"] = checks.around(function, role)
    fields["error"] = "returned" if checks.returns_error(function) else "MPI_SUCCESS"
    return "".join(templates).format(
        **fields, forward=forward, before=role.before, after=role.after, last=role.last
    )


def _row(function: Function, by_name: dict[str, Function]) -> str:
    plain, large = by_name[function.base], by_name.get(f"{function.base}_c")
    changes = widths.changes(plain, large) if large else None
    other = large if function is plain else plain
    arguments = [
        f'{{"{each.name}", "{each.type.removeprefix("const ")}", {widths.kind_of(each)}, '
        f"{changes[index] if changes else 'WIDTH_SAME'}}}"
        for index, each in enumerate(function.parameters)
    ]
    return _ROW.format(
        name=function.name,
        key=function.key,
        base=function.base,
        other_form=f"FN_{other.name}" if other and changes else "FN_NONE",
        family=role_of(function).family.upper(),
        count=len(function.parameters),
        rules=checks.exemptions(function),
        invoke="NULL" if function.returns == "double" else f"invoke_{function.name}",
        arguments=", ".join([*arguments, "{NULL, NULL, 0, 0}"]),
    )


def source(functions: list[Function]) -> str:
    by_name = {function.name: function for function in functions}
    return "".join(
        [
            '#include "recorder/checks/checks.h"\n',
            '#include "recorder/families.h"\n#include "stack/chain.h"\n',
            *(_wrapper(function) for function in functions),
            "\nconst struct function functions[FN_COUNT] = {\n",
            *(_row(function, by_name) for function in functions),
            "};\n",
        ]
    )


def numbers(functions: list[Function]) -> str:
    names = "".join(f"    FN_{function.name},\n" for function in functions)
    families = ", ".join(f"FAMILY_{family.upper()}" for family in FAMILIES)
    quoted = ", ".join(f'"{family}"' for family in FAMILIES)
    return (
        f"#pragma once\nenum {{\n{names}    FN_COUNT,\n    FN_NONE = FN_COUNT\n}};\n"
        f"enum family {{ {families} }};\n#define FAMILY_NAMES {{{quoted}}}\n"
    )


def types(functions: list[Function]) -> str:
    return "#pragma once\n" + "".join(_TYPES.format(**_fields(each)) for each in functions)


def tool_keys(functions: list[Function]) -> str:
    """The generated half of the public tool header."""
    keys = "".join(f"    MS_{function.name} = {function.key},\n" for function in functions)
    hooks = "".join(
        f"#define MPISCOPE_HOOK_{function.name}(name) {function.returns} name("
        + ", ".join(["mpiscope_tool *tool", *(each.declaration for each in function.parameters)])
        + ")\n"
        for function in functions
    )
    return (
        "/* Generated from the MPI standard. Include mpiscope_tool.h, not this file. */\n"
        f"#pragma once\n\ntypedef enum mpiscope_key {{\n{keys}}} mpiscope_key;\n\n{hooks}"
    )
