"""What the user asked of `mpiscope run`, in a form that can be handed to another process."""

import json
from dataclasses import asdict, dataclass, field
from typing import Self

from mpiscope.collect.client.collector import DEFAULT_SAMPLE_RATE
from mpiscope.launch.new_recording import DEFAULT_BUDGET

# The exit status of a program that succeeded, though --check found an error in it.
CHECK_STATUS = 87


@dataclass(frozen=True)
class RunSettings:
    output: str | None = None
    dashboard: bool = False
    tools: list[str] = field(default_factory=list)
    cvars: dict[str, str] = field(default_factory=dict)
    watch: list[str] = field(default_factory=list)
    subscribe: list[str] = field(default_factory=list)
    mpi: str | None = None
    hub_address: str | None = None
    budget: str = DEFAULT_BUDGET
    sample_rate: int = DEFAULT_SAMPLE_RATE
    check: bool = False
    reserve: int = 0
    hang_after_s: float | None = None
    abort_on_hang: bool = False

    def to_text(self) -> str:
        # Unlike msgspec, json keeps the bytes of a path that is not UTF-8.
        return json.dumps(asdict(self))

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(**json.loads(text))
