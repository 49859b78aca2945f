"""mpiscope.mpit alone, on two ranks."""

import ctypes
import warnings

from mpi4py import MPI
from scenarios import Skip, raises, run

from mpiscope import mpit

world = MPI.COMM_WORLD
vendor = MPI.get_vendor()[0]
OPEN_MPI = vendor == "Open MPI"
NUMBER = "coll_tuned_alltoall_algorithm_max_requests" if OPEN_MPI else "MPIR_CVAR_BCAST_MIN_PROCS"
CHOICE = "coll_tuned_bcast_algorithm" if OPEN_MPI else "MPIR_CVAR_BCAST_INTRA_ALGORITHM"
UNEXPECTED = "pml_ob1_unexpected_msgq_length"


def only_open_mpi():
    if not OPEN_MPI:
        raise Skip(f"{vendor} has no such variable")


def only_with_monitoring():
    only_open_mpi()
    if MPI.get_vendor()[1] < (5,):
        raise Skip("Debian's Open MPI 4 does not load the monitoring pml")


def check_every_cvar_and_safe_pvar_is_read():
    values = [variable.read() for variable in mpit.cvars()]
    assert len(values) > 300
    assert {type(value) for value in values} <= {bool, int, float, str, tuple}
    targets = {"none": None, "comm": world}
    with mpit.PvarSession() as session:
        for variable in mpit.pvars():
            if variable.safe:
                handle = session.bind(variable, targets[variable.binding])
                handle.start()
                value = handle.read()
                assert handle.count == (len(value) if isinstance(value, tuple) else 1)


def check_the_thread_level_stays():
    mpit.cvars()
    assert MPI.Query_thread() == MPI.THREAD_MULTIPLE


def check_categories_hold_the_cvars():
    listed = {variable.name for variable in mpit.cvars()}
    grouped = {variable.name for group in mpit.categories() for variable in group.cvars()}
    assert grouped <= listed
    assert len(grouped) > 0.9 * len(listed)
    first = mpit.categories()[0]
    assert mpit.category(first.name) == first


def check_a_write_is_read_back():
    variable = mpit.cvar(NUMBER)
    before = variable.read()
    assert variable.write(before + 3) == before + 3
    assert mpit.cvar(NUMBER).read() == before + 3
    assert variable.write(str(before)) == before


def check_choices_go_by_name():
    if vendor == "Intel MPI" or (vendor == "MPICH" and MPI.get_vendor()[1] < (4, 1)):
        raise Skip(f"this {vendor} describes no choices in a way that can be read")
    variable = mpit.cvar(CHOICE)
    before = variable.read()
    assert before in ("auto", "ignore")
    assert variable.write("binomial") == "binomial"
    with raises(mpit.InvalidValueError, "binomial"):
        variable.write("fastest")
    with raises(mpit.InvalidValueError, "one of"):
        variable.write(99)
    assert variable.read() == "binomial"
    assert variable.write(variable.choices[before]) == before


def check_wrong_values_change_nothing():
    variable = mpit.cvar(NUMBER)
    before = variable.read()
    for value in ("many", 1.5, None, [1], "", 2**31, -(2**31) - 1):
        with raises(mpit.InvalidValueError, NUMBER):
            variable.write(value)
    assert variable.read() == before
    text = next(v for v in mpit.cvars() if v.datatype == "MPI_CHAR" and v.writable)
    before = text.read()
    for value, reason in (("x" * 5000, "at most"), (3, "a string"), ("a\0b", "NUL")):
        with raises(mpit.InvalidValueError, reason):
            text.write(value)
    assert text.read() == before


def check_read_only_is_refused():
    only_open_mpi()
    with raises(mpit.ReadOnlyError, "at launch"):
        mpit.cvar("btl_self_eager_limit").write(2048)


def check_unknown_names_suggest_near_ones():
    with raises(mpit.UnknownNameError, NUMBER):
        mpit.cvar(NUMBER[:-1] + "x")
    for find in (mpit.pvar, mpit.event, mpit.category):
        with raises(mpit.UnknownNameError, "'no such thing'"):
            find("no such thing")


def check_freed_handles_raise():
    with mpit.cvar(NUMBER).bind() as handle:
        handle.read()
    with raises(mpit.InvalidHandleError):
        handle.read()
    handle.free()


def check_another_consumer_may_come_and_go():
    library = ctypes.CDLL(MPI.__file__)
    with mpit.cvar(NUMBER).bind() as handle:
        before = handle.read()
        assert library.MPI_T_init_thread(MPI.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int())) == 0
        assert library.MPI_T_finalize() == 0
        assert handle.read() == before


def check_unreceived_messages_are_counted():
    only_open_mpi()
    comm = world.Dup()
    with mpit.PvarSession() as session:
        handle = session.bind(UNEXPECTED, comm)
        assert handle.read() == (0, 0)
        world.Barrier()
        if comm.rank == 1:
            for tag in range(6):
                comm.Send(b"x", 0, tag)
        else:
            comm.Recv(bytearray(1), 1, 5)
            assert handle.read() == (0, 5)
            for tag in range(5):
                comm.Recv(bytearray(1), 1, tag)
            assert handle.read() == (0, 0)
        comm.Free()
        with raises(mpit.InvalidHandleError, "freed"):
            handle.read()


def check_objects_of_the_wrong_kind_are_refused():
    with raises(mpit.InvalidValueError, "no object"):
        mpit.cvar(NUMBER).read(world)
    if OPEN_MPI:
        with mpit.PvarSession() as session:
            for target in (None, MPI.INT, MPI.COMM_NULL, 3):
                with raises(mpit.InvalidValueError, "MPI.Comm"):
                    session.bind(UNEXPECTED, target)


def check_stopping_one_monitor_leaves_the_other():
    only_with_monitoring()
    other = 1 - world.rank
    with mpit.PvarSession() as first, mpit.PvarSession() as second:
        stopped, running = (s.bind("pml_monitoring_messages_count", world) for s in (first, second))
        first.start()
        second.start()
        before = running.read()[other]
        first.stop()
        world.Sendrecv(b"x", other, recvbuf=bytearray(1), source=other)
        assert (stopped.read()[other], running.read()[other]) == (before, before + 1)


def check_an_unsafe_pvar_needs_force():
    only_with_monitoring()
    with mpit.PvarSession() as session:
        with raises(mpit.UnsafeError, "force=True"):
            session.bind("pml_monitoring_flush")
        with warnings.catch_warnings(action="error"), raises(mpit.UnsafeWarning):
            session.bind("pml_monitoring_flush", force=True)


def check_a_name_in_two_classes_needs_its_class():
    if vendor != "Intel MPI":
        raise Skip(f"{vendor} repeats no name")
    with raises(mpit.InvalidValueError, "var_class"):
        mpit.pvar("idle")
    assert mpit.pvar("idle", "timer").datatype == "MPI_DOUBLE"


def check_a_bound_pvar_raises_after_finalize():
    only_open_mpi()
    with mpit.PvarSession() as session:
        handle = session.bind(UNEXPECTED, world)
        MPI.Finalize()
        with raises(mpit.InvalidHandleError, "finalized"):
            handle.read()


run(globals())
