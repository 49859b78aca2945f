"""A tuning as its owner reports it. It travels in the recording's info, which every page reads."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import msgspec

from mpiscope._log import survive

_KEY = "tuning"

Stage = Literal["profile", "search", "confirmation"]


class Trial(msgspec.Struct, frozen=True, omit_defaults=True):
    """One run of the program."""

    stage: Stage
    # How its settings differ from the starting ones, as NAME=VALUE.
    settings: tuple[str, ...]
    relaunched: bool
    # The cvar whose values the search was comparing.
    cvar: str | None = None
    # It has one of these two.
    time_ns: Annotated[int, msgspec.Meta(gt=0)] | None = None
    failure: str | None = None


class TuningState(msgspec.Struct):
    # What is being tuned, in words: a command, a function or a cell.
    subject: str
    budget_s: Annotated[float, msgspec.Meta(gt=0)]
    elapsed_s: float = 0.0
    trials: list[Trial] = []
    # What was left out, and what the user must know before using the result.
    notes: list[str] = []
    # None until the tuning has ended.
    verdict: str | None = None
    # The interval of the winner's speedup, if it was measured afresh.
    interval: tuple[float, float] | None = None
    # These three keep their defaults unless a gain was shown.
    speedup: float = 1.0
    cvars: dict[str, str] = {}
    exports: str = ""

    def to_info(self) -> dict[str, Any]:
        return {_KEY: msgspec.to_builtins(self)}

    @classmethod
    def from_info(cls, info: Mapping[str, Any]) -> Self | None:
        if _KEY in info:
            with survive("reading a tuning", msgspec.ValidationError):
                return msgspec.convert(info[_KEY], cls)
        return None
