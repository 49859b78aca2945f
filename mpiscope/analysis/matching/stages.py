"""Which rows of the stream post and complete each send and receive.

An operation is held as the numbers of its rows, so that only the columns in use are ever copied.
"""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mpiscope.analysis.query import joining
from mpiscope.analysis.query.joining import Rows
from mpiscope.analysis.query.selection import RANK, THREAD
from mpiscope.recording.grouping import small_keys
from mpiscope.recording.schema import Flag, Op

# A row with none of these flags is no stage of an operation.
STAGE = Flag.POSTS | Flag.COMPLETES | Flag.NUMBERS | Flag.FREED
Mask = NDArray[np.bool_]


class Stages:
    """The sends and receives among some `rows` of the stream. Other rows are passed over."""

    def __init__(self, rows: pl.DataFrame) -> None:
        self.rows = rows
        self._flags, op = rows["flags"].to_numpy(), rows["op"].to_numpy()
        self._is_send, self._is_receive = op == Op.SEND.value, op == Op.RECEIVE.value
        self._are_stages: Mask = (self._is_send | self._is_receive) & self.flagged(STAGE)
        self._posts, self._completes = self.flagged(Flag.POSTS), self.flagged(Flag.COMPLETES)
        self._has_peer, self._has_request, has_ordinal = (
            rows[name].is_not_null().to_numpy() for name in ("peer", "request", "ordinal")
        )
        self._is_numbered = has_ordinal & ~self.flagged(Flag.UNCERTAIN)
        self._requests, self._request_count = small_keys([rows], [*RANK, "request"])

    def flagged(self, flags: Flag) -> Mask:
        """Whether each row has any of these flags."""
        return np.asarray(self._flags & flags.value != 0)

    def sends(self) -> pl.DataFrame:
        """A row for each message sent, with its channel and `ordinal`, and the numbers of the rows
        that `post` it and by which it is `done`. A blocking send has one row for both."""
        post = np.flatnonzero(self._is_send & self._posts & self._has_peer)
        ends = self._is_send & self.flagged(Flag.COMPLETES | Flag.FREED) & ~self._posts
        done = self._first_of_request(post, ends)
        if (cancelled := self.flagged(Flag.CANCELLED)).any():
            kept = ~cancelled[done] | (done < 0)
            post, done = post[kept], done[kept]
        done = np.where(self._completes[post], post, done)
        numbering = np.where(self._is_numbered[post], post, -1)
        return self._messages(post, numbering, {"rank": "source", "peer": "dest"}, post, done)

    def receives(self) -> pl.DataFrame:
        """The same for each message received. Its `post` may be missing, as may a send's `done`."""
        received = self._is_receive & self._completes & self._has_peer
        done = np.flatnonzero(received & ~self.flagged(Flag.CANCELLED))
        earlier = self._is_receive & ~self._completes
        post = self._first_of_request(done, earlier & self._posts)
        numbering = np.where(self._is_numbered[done], done, -1)
        if (numbering < 0).any():
            is_sure = ~self.flagged(Flag.UNCERTAIN)[done]
            for other in self._first_of_request(done, earlier & self.flagged(Flag.NUMBERS)), post:
                tells = (numbering < 0) & is_sure & self._is_numbered[other]
                numbering = np.where(tells, other, numbering)
        post = np.where(self._posts[done], done, post)
        return self._messages(done, numbering, {"peer": "source", "rank": "dest"}, post, done)

    def lack_partner(self) -> Mask:
        """Whether each row shows that its operation has no partner to be found."""
        unseen = self.flagged(Flag.FREED) | (self._completes & ~self._has_peer)
        nowhere = self._is_send & self._posts & ~self._has_peer
        alone: Mask = self.flagged(Flag.CANCELLED) | nowhere | (self._is_receive & unseen)
        return alone & self._are_stages

    def rest(self, *gone: Rows) -> pl.DataFrame:
        """The stages of all operations but those that have one of these rows. An operation is known
        by its request, or else by its call."""
        is_gone = np.zeros(self.rows.height, np.bool_)
        for rows in gone:
            is_gone[rows] = True
        requests = np.zeros(self._request_count, np.bool_)
        requests[self._requests[np.flatnonzero(is_gone & self._has_request)]] = True
        left = np.flatnonzero(
            self._are_stages & ~is_gone & ~(requests[self._requests] & self._has_request)
        )
        rest = joining.take(self.rows, self.rows.columns, left)
        if rest["request"].has_nulls():
            call = [*THREAD, "seq"]
            blocking = joining.take(self.rows, call, np.flatnonzero(is_gone & ~self._has_request))
            rest = rest.filter(rest["request"].is_not_null() | ~joining.is_in(rest, blocking, call))
        return rest

    def _first_of_request(self, rows: Rows, among: Mask) -> Rows:
        """For each of some rows, the first of those `among` others that has its request."""
        others = np.flatnonzero(among & self._has_request)
        firsts = np.full(self._request_count, none := self.rows.height, np.int32)
        np.minimum.at(firsts, self._requests[others], others.astype(np.int32))
        found = firsts[self._requests[rows]].astype(np.intp)
        found[found == none] = -1
        return found

    def _messages(
        self, rows: Rows, numbering: Rows, ends: dict[str, str], post: Rows, done: Rows
    ) -> pl.DataFrame:
        channels = joining.take(self.rows, ["generation", "comm", *ends, "tag"], rows)
        channels.columns = ["generation", "comm", *ends.values(), "tag"]
        ordinal = joining.take(self.rows, ["ordinal"], numbering)["ordinal"]
        return channels.hstack([ordinal, pl.Series("post", post), pl.Series("done", done)])
