"""A small MPI that runs a program of `generator.py`, and so knows whether it can finish.

A seed makes each choice that the standard leaves to a library: what is buffered, whom a collective
waits for, and the order of events. Sleeps and slow transfers last until `release`.
"""

import random
from collections import defaultdict, deque
from dataclasses import dataclass, field


@dataclass(eq=False)
class Operation:
    rank: int
    thread: int
    # "send", "receive", "probe" or "collective"
    kind: str
    step: tuple
    peer: int | None
    # The other side of a message.
    match: "Operation | None" = None
    buffered: bool = False
    slow: bool = False
    cancelled: bool = False
    # A collective's place on its communicator, and the ranks that it waits for.
    ordinal: int = 0
    needs: frozenset = frozenset()
    # A call has told the program that it is complete.
    returned: bool = False


@dataclass
class Thread:
    steps: list
    place: int = 0
    # The operations of the call that it is in, and those that no wait has completed yet.
    call: list | None = None
    requests: list = field(default_factory=list)

    @property
    def step(self):
        return self.steps[self.place] if self.place < len(self.steps) else None


class Run:
    def __init__(self, program, seed):
        self.program, self._pick = program, random.Random(seed)
        self._buffering = self._pick.choice([0, 0.5, 1])
        self._slowness = self._pick.choice([0, 0.3])
        # The buffer may have room for one destination's messages only.
        self._is_tight = self._pick.random() < 0.2
        self._lets_mismatches_pass = self._pick.random() < 0.3
        self.threads = {key: Thread(steps) for key, steps in program.threads.items()}
        self.released = False
        # By rank, in the order of posting.
        self.operations = defaultdict(list)
        self.entered = defaultdict(dict)
        self._in_transit, self._unexpected = defaultdict(deque), defaultdict(list)
        # The communicators that each rank has freed, and those of them whose counts it has lost.
        self._freed, self.forgotten = defaultdict(set), defaultdict(set)

    @property
    def finished(self):
        return all(thread.step is None for thread in self.threads.values())

    def places(self, rank):
        return [thread.place for key, thread in self.threads.items() if key[0] == rank]

    def settle(self):
        """Runs until nothing can move."""
        while True:
            movers = [*self.threads, *(each for each in self._in_transit.values() if each)]
            self._pick.shuffle(movers)
            # One mover may get far ahead of the others.
            burst = self._pick.choice([1, 1, 100])
            if not any(self._move(mover, burst) for mover in movers):
                return self

    def release(self):
        self.released = True
        return self.settle()

    def _collectives_of(self, comm):
        """What each member calls on a communicator, from first to last."""
        mains = (self.program.threads[rank, 0] for rank in self.program.comms[comm])
        return [[s for s in steps if s.kind == "collective" and s.comm == comm] for steps in mains]

    def is_complete(self, each):
        if each.kind == "collective":
            return self._has_ended(each)
        if each.kind == "probe":
            return any(_accepts(each, send) for send in self._unexpected[each.rank])
        if each.match is not None:
            send = each if each.kind == "send" else each.match
            return self.released or not send.slow
        return each.cancelled or (each.buffered and self._has_room(each))

    def _has_room(self, send):
        own = self.operations[send.rank]
        earlier = (each for each in own[: own.index(send)] if each.kind == "send")
        return not self._is_tight or all(each.match or each.peer == send.peer for each in earlier)

    def _has_ended(self, each):
        entered = self.entered[each.step.comm, each.ordinal]
        if self._lets_mismatches_pass:
            partners = entered.keys()
        else:
            call = each.step.function, each.peer
            partners = {
                n for n, other in entered.items() if (other.step.function, other.peer) == call
            }
        # Data takes two ranks to move, and only a correct program waits for it.
        if each.slow and not self.released and len(entered) > 1:
            first, *others = self._collectives_of(each.step.comm)
            if all(own == first for own in others):
                return False
        return each.needs <= partners

    def _move(self, mover, burst):
        if isinstance(mover, deque):
            self._arrive(mover.popleft())
            return True
        moves = 0
        while moves < burst and self._advance(*mover):
            moves += 1
        return moves > 0

    def _advance(self, rank, number):
        thread = self.threads[rank, number]
        if (step := thread.step) is None:
            return False
        if thread.call is None:
            thread.call = self._begin(rank, number, step)
            return True
        done = [each for each in thread.call if self.is_complete(each)]
        if step.function == "Waitany" and done:
            done = [self._pick.choice(done)]
        elif len(done) < len(thread.call) or (step.kind == "sleep" and not self.released):
            return False
        helper = self.threads.get((rank, 1))
        if step.kind == "join" and helper and helper.step:
            return False
        for each in done:
            each.returned = True
        thread.requests = [each for each in thread.requests if not each.returned]
        thread.place, thread.call = thread.place + 1, None
        return True

    def _begin(self, rank, number, step):
        """Posts a step's operations, and gives those that its call waits for."""
        thread, posted = self.threads[rank, number], []
        if step.kind == "wait":
            return thread.requests
        if step.kind in ("receive", "exchange"):
            source = step.source if step.kind == "exchange" else step.peer
            kind = "probe" if step.function == "Probe" else "receive"
            posted.append(self._receive(Operation(rank, number, kind, step, source)))
        if step.kind in ("send", "exchange"):
            posted.append(self._send(Operation(rank, number, "send", step, step.peer)))
        if step.kind == "collective":
            posted.append(self._enter(Operation(rank, number, "collective", step, step.peer)))
        if step.kind == "free":
            self._freed[rank].add(step.comm)
        if step.kind == "churn":
            self.forgotten[rank] |= self._freed[rank] - {each.step.comm for each in thread.requests}
        self.operations[rank] += posted
        if step.blocks:
            return posted
        thread.requests += posted
        return []

    def _send(self, send):
        synchronous = send.step.function in ("Ssend", "Issend")
        send.buffered = not synchronous and self._pick.random() < self._buffering
        send.slow = not send.buffered and self._pick.random() < self._slowness
        self._in_transit[send.rank, send.peer].append(send)
        return send

    def _arrive(self, send):
        for each in self.operations[send.peer]:
            if (
                each.kind == "receive"
                and not (each.match or each.cancelled)
                and _accepts(each, send)
            ):
                send.match, each.match = each, send
                return
        self._unexpected[send.peer].append(send)

    def _receive(self, receive):
        waiting = self._unexpected[receive.rank]
        # Only the messages of one source keep their order.
        oldest = {send.rank: send for send in reversed(waiting) if _accepts(receive, send)}
        if oldest and receive.kind == "receive":
            send = receive.match = self._pick.choice(list(oldest.values()))
            send.match = receive
            waiting.remove(send)
        receive.cancelled = receive.step.function == "Cancel" and not oldest
        return receive

    def _enter(self, each):
        comm, members = each.step.comm, self.program.comms[each.step.comm]
        earlier = (other for other in self.operations[each.rank] if other.kind == "collective")
        each.ordinal = 1 + sum(other.step.comm == comm for other in earlier)
        more = {rank for rank in members if self._pick.random() >= self._buffering}
        each.needs = frozenset(senders_to(each.rank, each.step) | more)
        each.slow = self._pick.random() < self._slowness
        self.entered[comm, each.ordinal][each.rank] = each
        return each


def senders_to(rank, step):
    """The ranks without which the standard does not let a collective end on this one."""
    name = step.function.lower()
    if rank not in step.among or (name.endswith("reduce") and step.peer not in (None, rank)):
        return set()
    return {step.peer} if name.endswith("bcast") else set(step.among)


def _accepts(receive, send):
    wanted = receive.step
    return (
        wanted.comm == send.step.comm
        and receive.peer in (None, send.rank)
        and wanted.tag in (None, send.step.tag)
    )
