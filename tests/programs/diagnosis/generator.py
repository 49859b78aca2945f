"""Makes a random MPI program from a seed. `model.py` and `generated.py` run it.

The ranks take their parts in a list of events in the same order, which is correct but for what
wildcards do. Most programs then get a fault or two, which may or may not make them hang.
"""

import random
from typing import NamedTuple

ANY = None
SENDS = ("Send", "Send", "Ssend", "Isend", "Isend", "Issend", "Send_init")
RECEIVES = ("Recv", "Recv", "Mprobe", "Probe", "Irecv", "Irecv", "Recv_init")
COLLECTIVES = ("Barrier", "Allreduce", "Bcast", "Reduce", "Alltoallv")


class Step(NamedTuple):
    """`kind` is "send", "receive", "exchange", "collective", "wait", or a step with no partner.

    Those are "sleep", "free", "churn" (make and free many communicators), "join" and "finalize".
    Ranks are those of the program, whatever the communicator.
    """

    kind: str
    function: str = ""
    comm: int | None = None
    # The destination, the source or the root. An exchange also has a `source`.
    peer: int | None = None
    tag: int | None = None
    source: int | None = None
    large: bool = False
    # The members that move data in a collective: the others have counts of 0.
    among: tuple[int, ...] = ()

    @property
    def blocks(self):
        return not self.function.startswith(("I", "Cancel")) and "_init" not in self.function


class Program(NamedTuple):
    size: int
    # The members of each communicator, in its order.
    comms: list[tuple[int, ...]]
    # By rank and thread. Thread 0 is the main one. What follows "finalize" runs in a callback.
    threads: dict[tuple[int, int], list[Step]]


WAIT_ALL = Step("wait", "Waitall")


def generate(seed):
    pick = random.Random(seed)
    size = pick.choice([2, 3, 3, 4])
    comms = [tuple(range(size))]
    comms += [tuple(pick.sample(range(size), pick.randint(2, size))) for _ in range(2)]
    threads = {(rank, 0): [] for rank in range(size)}
    threads |= {(rank, 1): [] for rank in range(size) if pick.random() < 0.2}
    program = Program(size, comms, threads)
    wildcards = pick.choice([0, 0, 0.2, 0.5])
    for _ in range(pick.randint(2, 10)):
        _add_event(pick, program, wildcards)
    for _ in range(pick.choice([0, 1, 1, 2, 3])):
        _add_fault(pick, program)
    for _ in range(pick.randint(1, 2)):
        steps = pick.choice(list(threads.values()))
        steps.insert(pick.randint(0, len(steps)), Step("sleep"))
    for rank in range(size):
        _add_ending(pick, program, rank)
    return program


def _add_event(pick, program, wildcards):
    comm = pick.randrange(len(program.comms))
    members, tag, large = program.comms[comm], pick.randrange(2), pick.random() < 0.4
    one, other = pick.sample(members, 2)

    def add(rank, *steps, main=False):
        thread = 1 if (rank, 1) in program.threads and not main and pick.random() < 0.5 else 0
        own = program.threads[rank, thread]
        own += steps
        if not steps[-1].blocks and pick.random() < 0.5:
            waits = ["Waitall", "Waitall", "Waitany", *["Testall"] * (thread == 0)]
            own.append(Step("wait", pick.choice(waits)))

    kind = pick.choices(["message", "collective", "ring", "cancel"], [12, 6, 1, 1])[0]
    if kind == "message":
        add(one, Step("send", pick.choice(SENDS), comm, other, tag, large=large))
        source, wanted = (ANY if pick.random() < wildcards else each for each in (one, tag))
        receive = Step("receive", pick.choice(RECEIVES), comm, source, wanted)
        add(other, receive, *[receive._replace(function="Recv")] * (receive.function == "Probe"))
    elif kind == "collective":
        step = _collective(pick, comm, members)
        for rank in members:
            add(rank, step, main=True)
    elif kind == "ring":
        for place, rank in enumerate(members):
            right, left = members[(place + 1) % len(members)], members[place - 1]
            add(rank, Step("exchange", "Sendrecv", comm, right, tag, left, large))
    else:
        add(one, Step("receive", "Cancel", comm, other, tag))


def _collective(pick, comm, members):
    name = pick.choice(COLLECTIVES)
    root = pick.choice(members) if name in ("Bcast", "Reduce") else None
    among = members
    if name != "Barrier" and pick.random() < 0.35:
        among = tuple(pick.sample(members, 2)) if name == "Alltoallv" else ()
    function = name if pick.random() < 0.6 else f"I{name.lower()}"
    return Step("collective", function, comm, root, among=among)


def _add_fault(pick, program):
    steps = pick.choice(list(program.threads.values()))
    if not steps:
        return
    place = pick.randrange(len(steps))
    step, fault = steps[place], pick.choice(["move", "move", "move", "drop", "change", "return"])
    if fault == "move":
        steps.insert(pick.randrange(len(steps)), steps.pop(place))
    elif fault == "return":
        del steps[place:]
    elif fault == "change" and step.kind == "collective":
        steps[place] = _collective(pick, step.comm, program.comms[step.comm])
    elif fault == "change" and step.tag is not None:
        steps[place] = step._replace(tag=1 - step.tag)
    else:
        del steps[place]


def _add_ending(pick, program, rank):
    main, helper = program.threads[rank, 0], program.threads.get((rank, 1), [])
    for comm, members in enumerate(program.comms):
        used = [place for place, step in enumerate(main) if step.comm == comm]
        shared = any(step.comm == comm for step in helper)
        if comm and rank in members and not shared and pick.random() < 0.6:
            # Not every library survives the freeing of a communicator under a collective.
            posts = any(main[n].kind == "collective" and not main[n].blocks for n in used)
            frees = [WAIT_ALL] * posts + [Step("free", comm=comm)]
            place = max(used, default=-1) + 1
            main[place:place] = frees + [Step("churn")] * (pick.random() < 0.2)
    helper.append(WAIT_ALL)
    # A rank with one thread may do its last steps from within MPI_Finalize.
    early = (rank, 1) not in program.threads and pick.random() < 0.2
    place = pick.randint(0, len(main)) if early else len(main)
    main[place:place] = [WAIT_ALL, Step("join"), Step("finalize")]
    main.append(WAIT_ALL)
