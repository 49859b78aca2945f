"""What the checks do around each function, as C statements, and which rules it is exempt from."""

import re

from mpiscope.probe.generator.roles import Role
from mpiscope.probe.generator.standard import Function

_CONVERSION = r".*_(c2f|f2c|toint|fromint)"
# The standard allows these from any thread and at any time. The clock works so in every library.
_ALWAYS_ALLOWED = re.compile(
    rf"""Init(_thread)? | Initialized | Finalized | Get_(library_)?version | Abi_.* | Info_.* | T_.*
    | Session_(init|create_errhandler|call_errhandler) | Errhandler_free | Error_(class|string)
    | (Add|Remove)_error_.* | Wtime | Wtick | Pcontrol | Aint_.* | Get_address | Abort
    | {_CONVERSION}""",
    re.VERBOSE,
)

_KINDS = {
    "MPI_Comm*": "COMMUNICATOR",
    "MPI_Datatype*": "DATATYPE",
    "MPI_Group*": "GROUP",
    "MPI_Win*": "WINDOW",
    "MPI_File*": "FILE",
    "MPI_Request*": "REQUEST",
}
_FREES = re.compile(r"(Comm|Type|Group|Win|Request)_free|Comm_disconnect|File_close")
# These give a handle that is not the program's to free, or not a new one.
_MAKES_NONE = re.compile(r"Comm_get_parent|Type_(commit|create_f90_.*)|File_get_view")

_ON_AN_OBJECT = re.compile(
    r"""Win_(fence|free|set_info)
    | File_(close|sync|set_(view|size|info|atomicity)|preallocate|seek_shared)
    | File_.*_(all|ordered).*""",
    re.VERBOSE,
)

_WINDOW_CALLS = {
    "Win_fence": ("", "end_fence(&call, win, assert)"),
    "Win_start": ("", "open_epoch(&call, win, ALL_TARGETS)"),
    "Win_lock_all": ("", "open_epoch(&call, win, ALL_TARGETS)"),
    "Win_lock": ("", "open_epoch(&call, win, rank)"),
    "Win_complete": ("", "close_epoch(&call, win, ALL_TARGETS)"),
    "Win_unlock_all": ("", "close_epoch(&call, win, ALL_TARGETS)"),
    "Win_unlock": ("", "close_epoch(&call, win, rank)"),
    "Win_create_dynamic": ("", "add_window(&call, win, 0, 0)"),
    "Win_free": ("check_free_window(&call, win)", ""),
}


def exemptions(function: Function) -> str:
    """The `exemptions` of base/functions.h."""
    if _ALWAYS_ALLOWED.fullmatch(function.base):
        own_codes = " | OWN_ERROR_CODES" if function.base.startswith("T_") else ""
        return f"WHILE_MPI_IS_DOWN | FROM_ANY_THREAD{own_codes}"
    return "FROM_ANY_THREAD" if function.base in ("Query_thread", "Is_thread_main") else "0"


def returns_error(function: Function) -> bool:
    return function.returns == "int" and not re.fullmatch(_CONVERSION, function.base)


def around(function: Function, role: Role) -> tuple[str, str]:
    """The statements that run before the call, and after it."""
    if function.base in ("Type_get_contents", "File_get_view"):
        return "expect_unseen_types()", ""
    if not role.timed:
        return "", ""
    before, after = _objects(function)
    if _ON_AN_OBJECT.fullmatch(function.base):
        name, kind = ("win", "WINDOW") if "win" in function.names else ("fh", "FILE")
        is_end = bool(_FREES.fullmatch(function.base))
        handle = f"{name} ? (uint64_t)*{name} : 0, true" if is_end else f"(uint64_t){name}, false"
        before += f"; begin_object_collective(&call, KIND_{kind}, {handle})"
        after += "; end_object_collective(&call)"
    first, last = _with_buffers(function, role)
    if first:
        before += f"; if (UNLIKELY(probe.checks_buffers)) {{ {first}; }}"
    if last:
        after += f"; if (UNLIKELY(probe.checks_buffers)) {{ {last}; }}"
    return before, after


def _objects(function: Function) -> tuple[str, str]:
    """Counts the objects that a call makes or frees."""
    if function.base == "Type_commit":
        return "", "commit_type(&call, datatype)"
    handles = [each for each in function.parameters if each.type in _KINDS and not each.is_array]
    if not handles or _MAKES_NONE.fullmatch(function.base):
        return "", ""
    name, kind = handles[-1].name, _KINDS[handles[-1].type]
    if _FREES.fullmatch(function.base):
        return f"if ({name}) {{ remove_object(&call, KIND_{kind}, (uint64_t)*{name}); }}", ""
    if kind == "REQUEST" and not function.base.endswith("_init"):
        return "", ""
    made = f"add_object(&call, KIND_{kind}, (uint64_t)*{name}, {_sequence(function)})"
    if kind in ("WINDOW", "FILE"):
        made += f"; follow_collectives(&call, KIND_{kind}, (uint64_t)*{name})"
    return "", f"if (succeeded(&call)) {{ {made}; }}"


def _sequence(function: Function) -> str:
    """The sequence of basic types that a new datatype repeats."""
    if "array_of_types" in function.names:
        return (
            "sequence_of_struct(VARYING_TYPES(NULL, array_of_blocklengths, array_of_types), count)"
        )
    return "sequence_of(oldtype)" if "oldtype" in function.names else "0"


def _with_buffers(function: Function, role: Role) -> tuple[str, str]:
    """What runs only where buffers are checked."""
    names, base = function.names, function.base
    keep = f"keep_buffers(&call, {function.name_or_null('request')})"
    if role.family == "collective":
        return "", keep
    if "sendbuf" in names and "recvbuf" in names:
        send = "check_message(&call, OP_SEND, sendbuf, sendcount, sendtype, dest)"
        receive = "check_message(&call, OP_RECEIVE, recvbuf, recvcount, recvtype, source)"
        return f"call.buffers = NULL; {send}; {receive}", keep
    if role.family in ("send", "receive") and "buf" in names and "partitions" not in names:
        op = "OP_RECEIVE" if role.family == "receive" or "recvtag" in names else "OP_SEND"
        of_message = "call.record->operation.op != OP_NONE ? 0 : MPI_PROC_NULL"
        peer = next((name for name in ("source", "dest") if name in names), of_message)
        return (
            f"call.buffers = NULL; check_message(&call, {op}, buf, count, datatype, {peer})",
            keep,
        )
    if base in ("Cancel", "Request_free"):
        return "check_dropping(&call, request)", ""
    if re.fullmatch("(Wait|Test)(all|any|some)", base):
        return "check_request_list(&call)", ""
    if "target_rank" in names:
        return _access(function), "keep_buffers(&call, NULL)"
    if "disp_unit" in names and "comm" in names:
        first = "check_base(&call, base, size)" if "base" in names else ""
        return first, "add_window(&call, win, size, disp_unit)"
    return _WINDOW_CALLS.get(base, ("", ""))


def _access(function: Function) -> str:
    has_counts = "target_count" in function.names
    target = "target_count, target_datatype" if has_counts else "1, datatype"
    check = f"call.buffers = NULL; check_access(&call, win, target_rank, target_disp, {target})"
    if not has_counts or "result_addr" in function.names:
        return check
    op = "OP_RECEIVE" if function.base.lower().endswith("get") else "OP_SEND"
    origin = f"{op}, origin_addr, origin_count, origin_datatype"
    return f"{check}; check_origin(&call, {origin}, target_rank, bytes_of({target}))"
