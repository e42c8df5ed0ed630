"""What a forward pass reads on its way through the blocks, and what that costs."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Call(NamedTuple):
    block: str
    nth: int


class Origin(NamedTuple):
    """`kind` is "weight", with a parameter's name. Or it is "output" or "inside", with the Call that made the value."""

    kind: str
    of: str | Call


@dataclass
class Segment:
    """One call of a block, with the model's own code that leads up to it. The last has the loss, and no call.

    Attributes:
        reads: what its operators depend on.
        read_in_python: what Python has read outside the block, and so may steer all later code.
        buffers: the names of those that it touches.
        writes: the names of those that the code before the block changes.
        work: arithmetic and traffic, in floating-point operations.
        kept: the bytes that it keeps for the backward pass, outside the block and inside it.
        largest: the bytes of its largest tensor.
        inputs: the bytes that the block is given.
        outputs: those that it returns.
    """

    call: Call | None = None
    reads: set[Origin] = field(default_factory=set)
    read_in_python: set[Origin] = field(default_factory=set)
    buffers: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    work: float = 0
    operators: int = 0
    kept: list[int] = field(default_factory=lambda: [0, 0])
    largest: int = 0
    inputs: int = 0
    outputs: int = 0


@dataclass
class Route:
    """The pass of a few rows.

    Attributes:
        nbytes: the size of those rows.
        read_outside: the parameters that are read outside the block that they belong to.
        late_state: an attribute that changes after the first block, and that the next pass reads.
        loss: with dropout off. None if it is random even so.
    """

    segments: list[Segment]
    rows: int
    nbytes: int
    read_outside: set[str]
    loss: float | None
    validation: bool
    late_state: str | None = None

    def bytes_of(self, calls: set[Call]) -> int:
        """What those calls return."""
        return sum(segment.outputs for segment in self.segments if segment.call in calls)
