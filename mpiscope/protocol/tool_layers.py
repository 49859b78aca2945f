"""A layer of the tool stack, and which changes to it are allowed. Both ends check these."""

from typing import NamedTuple

from mpiscope._errors import Error


class Layer(NamedTuple):
    name: str
    number: int
    kind: str
    enabled: bool

    @property
    def is_fixed(self) -> bool:
        return why_fixed(self.name, self) is not None


def why_fixed(name: str, layer: Layer | None) -> str | None:
    """Why a layer cannot be moved, switched or removed, if so. `layer` is None if it is absent."""
    if name == "recorder":
        return "The recorder is the stack's fixed first layer."
    if layer is None:
        return f"There is no tool named {name} in the stack. stacks() lists the layers."
    if layer.kind == "pmpi":
        return (
            f"{name} is a PMPI library, which expects to see every call from MPI_Init to "
            "MPI_Finalize, so it stays in place. Launch again to change it."
        )
    if (name, layer.kind) == ("expose_mpit", "builtin"):
        return f"{name} has handed out handles that only it knows, so it stays in place."
    return None


def check_position(position: object, last: int) -> None:
    if type(position) is not int or not 1 <= position <= last:
        raise Error(f"The position must be from 1 to {last}, not {position!r}: 0 is the recorder.")
