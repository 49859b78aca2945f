"""What the recorder does around each function: its family, and a C statement before and after."""

import re
from dataclasses import dataclass

from mpiscope.probe.generator.standard import Function


@dataclass(frozen=True)
class Role:
    """`before` and `after` run around the timed call. Without `timed`, it is only counted."""

    family: str
    before: str = ""
    after: str = ""
    timed: bool = True
    # Runs once the call is no longer in flight. Calls of the executor go here, or in `before`.
    last: str = ""


_QUERY = re.compile(
    r"""Wtime | Wtick | Initialized | Finalized | Query_thread | Is_thread_main | Test_cancelled
    | Get_(count|elements|elements_x|address|version|library_version|processor_name)
    | (Comm|Group)_(rank|size|compare) | Comm_(remote_size|test_inter) | Group_translate_ranks
    | (Comm|Win|Type)_get_(attr|name) | Attr_get | Info_get.* | Error_(class|string)
    | Type_(size|size_x|match_size|get_.*) | Pack(_external)?_size | Op_commutative
    | Status_.* | .*_(c2f|f2c|toint|fromint) | Aint_.* | Abi_get_.* | Dims_create | Topo_test
    | Cart_(get|coords|rank|shift) | (Cartdim|Graphdims|Graph)_get | (Dist_g|G)raph_neighbors.*
    | T_.*_(get_.*|read|copy|changed)""",
    re.VERBOSE,
)

_SEND_MODES = {"": "0", "r": "0", "s": "FLAG_SYNCHRONOUS", "b": "FLAG_BUFFERED"}

_PAYLOAD = "payload_of(buf, count, datatype)"

# Each is an `enum shape`, or moves its data as one does.
_COLLECTIVES = "barrier|bcast|(all)?(gather|reduce)|scatter|alltoall|(ex)?scan|reduce_scatter"
_COLLECTIVES += "|neighbor_(allgather|alltoall)"

# By a completion call's suffix: its count, requests, statuses, their count, and its `after`.
_COMPLETIONS = {
    "": ("1", "{request}", "&status", "1", "end_one(&call, {flag}, NULL, status)"),
    "any": ("count", "array_of_requests", "&status", "1", "end_one(&call, {flag}, index, status)"),
    "all": (
        *("count", "array_of_requests", "&array_of_statuses", "count"),
        "end_all(&call, {flag}, array_of_statuses)",
    ),
    "some": (
        *("incount", "array_of_requests", "&array_of_statuses", "incount"),
        "end_some(&call, outcount, array_of_indices, array_of_statuses)",
    ),
}


def _init(session: str) -> Role:
    return Role("other", "begin_init()", f"end_init(&call, {session})", last="after_init(&call)")


_SPECIAL = {
    "Init": _init("NULL"),
    "Init_thread": _init("NULL"),
    "Session_init": _init("session"),
    "Finalize": Role("other", "begin_finalize(&call, NULL)", "end_finalize(&call)"),
    "Session_finalize": Role("other", "begin_finalize(&call, session)", "end_finalize(&call)"),
    "Start": Role("completion", "begin_start(&call, 1, request)", "end_start(&call)"),
    "Startall": Role(
        "completion", "begin_start(&call, count, array_of_requests)", "end_start(&call)"
    ),
    "Cancel": Role("completion", "begin_cancel(&call, request)"),
    "Request_free": Role(
        "completion", "begin_completion(&call, 1, request, NULL, 0)", "end_request_free(&call)"
    ),
    "Parrived": Role("completion", after="end_poll(&call, flag)"),
    "Win_test": Role("one_sided", "use_window(&call, win)", "end_poll(&call, flag)"),
    "Win_free": Role("one_sided", "begin_free_window(&call, win)", "end_free_window(&call)"),
    "File_close": Role("io", "begin_close_file(&call, fh)", "end_close_file(&call)"),
    "File_open": Role("io", "begin_collective(&call, comm, NULL)", "end_open_file(&call, fh)"),
    "Comm_free": Role("communicator", "begin_free_comm(&call, comm)", "end_free_comm(&call)"),
    "Comm_disconnect": Role("communicator", "begin_free_comm(&call, comm)", "end_free_comm(&call)"),
    "Comm_set_name": Role("communicator", "use_comm(&call, comm)", "end_rename(&call, comm_name)"),
    "Comm_spawn": Role(
        "communicator", "begin_spawn(&call, comm, root, argv)", "end_spawn(&call, intercomm)"
    ),
    "Comm_spawn_multiple": Role(
        "communicator", "begin_spawn(&call, comm, root, NULL)", "end_spawn(&call, intercomm)"
    ),
    "Comm_create_group": Role(
        "communicator", "use_comm(&call, comm)", "end_comm_of_group(&call, newcomm, &group, tag)"
    ),
    "Comm_create_from_group": Role(
        "communicator", after="end_comm_of_group(&call, newcomm, &group, hash_text(stringtag))"
    ),
    "Intercomm_create": Role(
        "communicator",
        "begin_collective(&call, local_comm, NULL)",
        "END_EMPTY_COLLECTIVE(&call, NULL); end_comm_of_group(&call, newintercomm, NULL, 0)",
    ),
    "Intercomm_create_from_groups": Role(
        "communicator",
        after="end_comm_of_group(&call, newintercomm, &local_group, hash_text(stringtag))",
    ),
    "Group_from_session_pset": Role(
        "communicator", after="end_group_of_pset(&call, session, pset_name, newgroup)"
    ),
    "Abort": Role("other", "begin_abort(&call, errorcode)"),
    "Group_free": Role("communicator", "forget_group(group)"),
}


def _send(function: Function) -> Role | None:
    match = re.fullmatch(r"(i?)([bsr]?)send", function.base.lower())
    if match is None:
        return None
    immediate, mode = match.groups()
    message = f"&call, {_PAYLOAD}, dest, tag, {_SEND_MODES[mode]}"
    after = "post_send(&call, request)" if immediate else "end_send(&call)"
    return Role("send", f"begin_send({message}, comm)", after)


def _receive(function: Function) -> Role | None:
    match = re.fullmatch(r"(i?)(m?)(recv|probe)", function.base.lower())
    if match is None:
        return None
    immediate, matched, verb = match.groups()
    if verb == "probe":
        flag = function.name_or_null("flag")
        if matched:
            before = "begin_receive(&call, NO_PAYLOAD, source, tag, comm, &status)"
            return Role("receive", before, f"end_matched_probe(&call, {flag}, message, status)")
        before = "begin_probe(&call, source, tag, comm, &status)"
        return Role("receive", before, f"end_probe(&call, {flag}, status)")
    begin = "begin_matched_receive" if matched else "begin_receive"
    what = "message" if matched else "source, tag, comm"
    return Role(
        "receive",
        f"{begin}(&call, {_PAYLOAD}, {what}, {'NULL' if immediate else '&status'})",
        "post_receive(&call, request)" if immediate else "end_receive(&call, status)",
    )


def _persistent(function: Function) -> Role | None:
    match = re.fullmatch(r"(p?)([bsr]?)(send|recv)_init", function.base.lower())
    if match is None:
        return None
    partitioned, mode, verb = match.groups()
    family, peer = ("send", "dest") if verb == "send" else ("receive", "source")
    op = f"OP_{family.upper()}"
    payload = "payload_of(buf, count * partitions, datatype)" if partitioned else _PAYLOAD
    message = f"{op}, {payload}, {peer}, tag, {_SEND_MODES[mode]}"
    after = f"init_message(&call, {message}, request, {'OP_OTHER' if partitioned else op})"
    return Role(family, "use_comm(&call, comm)", after)


def _exchange(function: Function) -> Role | None:
    match = re.fullmatch(r"(i?)sendrecv(_replace)?", function.base.lower())
    if match is None:
        return None
    immediate, replace = match.groups()
    sent = _PAYLOAD if replace else "payload_of(sendbuf, sendcount, sendtype)"
    room = _PAYLOAD if replace else "payload_of(recvbuf, recvcount, recvtype)"
    status = "NULL" if immediate else "&status"
    return Role(
        "send",
        f"begin_receive(&call, {room}, source, recvtag, comm, {status});\n"
        f"    begin_send(&call, {sent}, dest, sendtag, 0, comm)",
        "post_exchange(&call, request)" if immediate else "end_exchange(&call, status)",
    )


def _completion(function: Function) -> Role | None:
    match = re.fullmatch(r"(Wait|Test|Request_get_status)_?(|any|all|some)", function.base)
    if match is None:
        return None
    verb, variant = match.groups()
    count, requests, statuses, status_count, after = _COMPLETIONS[variant]
    peeks = verb == "Request_get_status"
    requests = requests.format(request="&request" if peeks else "request")
    flag = function.name_or_null("flag")
    if peeks:
        done = "outcount" if variant == "some" else "flag"
        return Role(
            "completion",
            f"begin_completion(&call, {count}, {requests}, NULL, 0)",
            f"end_get_status(&call, {done})",
        )
    return Role(
        "completion",
        f"begin_completion(&call, {count}, {requests}, {statuses}, {status_count})",
        after.format(flag=flag),
    )


def _buffer(function: Function, side: str) -> str:
    """One of a collective's two buffers, as a `struct buffer`."""

    def first(*names: str) -> str | None:
        return next((name for name in names if name in function.names), None)

    count = first(f"{side}counts", f"{side}count", "count", "recvcounts", "recvcount")
    kind = first(f"{side}types", f"{side}type", "datatype")
    if count is None or kind is None:
        return "NULL"
    macro = "VARYING_COUNTS" if count.endswith("s") else "SAME_BLOCKS"
    if kind.endswith("s"):
        macro = "VARYING_TYPES"
    return f"{macro}({first(f'{side}buf', 'buffer')}, {count}, {kind})"


def _collective(function: Function) -> Role | None:
    match = re.fullmatch(rf"i?({_COLLECTIVES})(v|w|_block)?(_init)?", function.base.lower())
    if match is None:
        return None
    shape = "ALLREDUCE" if match[1] == "scan" else match[1].upper()
    root = function.name_or_null("&root")
    request, op = function.name_or_null("request"), function.name_or_null("&op")
    sent, received = _buffer(function, "send"), _buffer(function, "recv")
    finish = "init_collective" if function.base.endswith("_init") else "end_collective"
    return Role(
        "collective",
        f"begin_transfer(&call, comm, SHAPE_{shape}, {sent}, {received}, {root}, {op})",
        f"{finish}(&call, SHAPE_{shape}, {sent}, {received}, {root}, {request})",
    )


def _one_sided(function: Function) -> Role | None:
    names = function.names
    if "target_rank" in names:
        origin = "bytes_of(origin_count, origin_datatype)"
        one = "bytes_of(1, datatype)"
        sent, received = {
            "put": (origin, "0"),
            "accumulate": (origin, "0"),
            "get": ("0", origin),
            "get_accumulate": (
                f"op == MPI_NO_OP ? 0 : {origin}",
                "bytes_of(result_count, result_datatype)",
            ),
            "fetch_and_op": (f"op == MPI_NO_OP ? 0 : {one}", one),
            "compare_and_swap": (f"2 * {one}", one),
        }[function.base.lower().removeprefix("r")]
        request = function.name_or_null("request")
        return Role(
            "one_sided",
            "use_target(&call, win, target_rank)",
            f"end_one_sided(&call, {sent}, {received}, {request})",
        )
    if not function.base.startswith("Win_"):
        return None
    if "comm" in names:
        return Role("one_sided", "begin_collective(&call, comm, NULL)", "end_window(&call, win)")
    if "rank" in names:
        return Role("one_sided", "use_target(&call, win, rank)")
    return Role("one_sided", "use_window(&call, win)" if "win" in names else "")


def _io(function: Function) -> Role | None:
    if not function.base.startswith("File_"):
        return None
    match = re.fullmatch(r"File_(i?)(read|write).*?(_begin|_end)?", function.base)
    if match is None:
        return Role("io", "use_file(&call, fh, NULL)" if "fh" in function.names else "")
    immediate, verb, split = match.groups()
    writes = "true" if verb == "write" else "false"
    if immediate:
        after = f"post_file_access(&call, {writes}, bytes_of(count, datatype), request)"
        return Role("io", "use_file(&call, fh, NULL)", after)
    if split == "_begin":
        return Role("io", "use_file(&call, fh, NULL)")
    return Role("io", "use_file(&call, fh, &status)", f"end_file_access(&call, {writes}, status)")


def _communicator(function: Function) -> Role | None:
    if not re.match(r"Comm_|Intercomm_|Group_|Cart_|Graph_|Dist_graph_", function.base):
        return None

    def first(kind: str) -> str | None:
        return next((each.name for each in function.parameters if each.type == kind), None)

    old, new = first("MPI_Comm"), first("MPI_Comm*")
    if old and new:
        root = function.name_or_null("&root")
        request = function.name_or_null("request")
        return Role(
            "communicator",
            f"begin_collective(&call, {old}, {root})",
            f"END_EMPTY_COLLECTIVE(&call, {request}); end_comm_of_parent(&call, {new}, {request})",
        )
    if "newgroup" in function.names:
        return Role("communicator", after=f"end_subgroup(&call, {first('MPI_Group')}, newgroup)")
    return Role("communicator", f"use_comm(&call, {old})" if old else "")


def _other(function: Function) -> Role:
    family = "send" if function.base.startswith("Pready") else "other"
    return Role(family, "use_comm(&call, comm)" if "comm" in function.names else "")


def role_of(function: Function) -> Role:
    if _QUERY.fullmatch(function.base):
        return Role("other", timed=False)
    return (
        _SPECIAL.get(function.base)
        or _send(function)
        or _receive(function)
        or _persistent(function)
        or _exchange(function)
        or _completion(function)
        or _collective(function)
        or _one_sided(function)
        or _io(function)
        or _communicator(function)
        or _other(function)
    )
