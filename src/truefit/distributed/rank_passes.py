"""One rank's forward and backward passes over its replica's micro-batches, a slot of the schedule at a time."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from truefit.batches.batch import Batch
from truefit.core import randomness, torch_private
from truefit.core.errors import PlanError, WorkerError
from truefit.distributed import serialization
from truefit.distributed.mesh import Backward, Retry, StageDone
from truefit.distributed.stage import Stage, StageOutput
from truefit.distributed.world import Ranks, World


class StageOutputTooLarge(Retry):
    """`args` are the stage that would send it, and how many times the room it needs."""


@dataclass
class _InFlight:
    received: list[Tensor] = field(default_factory=list)
    sent: list[Tensor] = field(default_factory=list)


@dataclass
class RankPasses:
    """After an error it does no more work, but keeps to the schedule, so that no other rank waits for it.

    Attributes:
        micro_batches: this replica's, each with its number in the batch.
        sizes: the bytes that each stage but the last may send.
        end_pass: called after each forward and backward pass, with whether this rank took part.
        results: what the visits returned, by the number of their micro-batch.
    """

    world: World
    stage: Stage
    peers: Ranks
    micro_batches: list[tuple[int, Batch]]
    sizes: list[int]
    seed: int
    visit: Callable[[Batch], Any]
    run_backward: Backward | None
    end_pass: Callable[[bool], None]
    results: dict[int, Any] = field(default_factory=dict)
    error: Exception | None = None
    _in_flight: dict[int, _InFlight] = field(default_factory=dict)
    _pool_due: bool = False
    _slot: int = 0

    @property
    def is_at_the_last(self) -> bool:
        return self._slot == len(self.micro_batches) - 1

    @property
    def received(self) -> list[Tensor]:
        """The leaves of the latest pass's graph that came from the stage before."""
        return next(reversed(self._in_flight.values()), _InFlight()).received

    def forward(self, slot: int, flat: Tensor | None = None) -> Tensor | None:
        packed, took_part, self._slot = serialization.Packed(None), False, slot
        self._pool_due = self.stage.is_last and slot == 0 and self.run_backward is not None
        if slot < len(self.micro_batches) and self.error is None:
            with self._noting_errors():
                flight = self._in_flight[slot] = _InFlight()
                received = StageOutput() if flat is None or self.stage.index == 0 else self._unpack(flat, flight)
                if received is None:
                    del self._in_flight[slot]
                else:
                    packed, took_part = self._run(slot, received) or packed, True
        self.pool_if_due(took_part=took_part)
        if self.run_backward is None:
            self._in_flight.clear()
        self._end(took_part)
        return None if self.stage.is_last else self._write(packed, self.stage.index)

    def backward(self, slot: int, flat: Tensor) -> Tensor | None:
        """The last stage has gone backwards in its visit already."""
        flight = self._in_flight.pop(slot, None)
        if not self.stage.is_last:
            with torch_private.modes_off():
                seeds: Any = serialization.unpack(flat, self.world.device) if flight is not None else None
            if seeds is None:
                flight = None
            if flight is not None and self.run_backward is not None:
                with self._noting_errors():
                    pairs = [pair for pair in zip(flight.sent, seeds, strict=True) if pair[1] is not None]
                    flight.sent = []
                    self.run_backward([tensor for tensor, _ in pairs], [seed for _, seed in pairs])
            self._end(flight is not None)
        if self.stage.index == 0:
            return None
        with torch_private.modes_off():
            gradients = None if flight is None or self.error else [leaf.grad for leaf in flight.received]
            return self._write(serialization.Packed(gradients), self.stage.index - 1)

    def pool(self, value: Any, *, took_part: bool = True) -> list[Any]:
        self._pool_due = False
        self._end(took_part)
        values = self.world.gather(value, self.peers) if len(self.peers) > 1 else [value]
        return [found for found in values if found is not None]

    def pool_if_due(self, *, took_part: bool = True) -> None:
        """The other replicas may be waiting in `pool`."""
        if self._pool_due:
            self.pool(None, took_part=took_part)

    def _run(self, slot: int, received: StageOutput) -> serialization.Packed | None:
        number, micro_batch = self.micro_batches[slot]
        seed = randomness.derive_seed(self.seed, number)
        randomness.seed_all(seed, self.world.device)
        self.stage.begin(seed, received)
        try:
            self.results[number] = self.visit(micro_batch)
        except StageDone:
            with torch_private.modes_off():
                packed = serialization.Packed(self.stage.output)
        else:
            if not self.stage.is_last:
                raise PlanError("The step did not reach the blocks of the later stages. Use replicas with shard=True.")
            return None
        finally:
            self.stage.begin(seed, StageOutput())
        if packed.size > self.sizes[self.stage.index]:
            raise StageOutputTooLarge(self.stage.index, packed.size / self.sizes[self.stage.index])
        self._in_flight[slot].sent = packed.tensors
        return packed

    def _unpack(self, flat: Tensor, flight: _InFlight) -> StageOutput | None:
        def as_leaf(view: Tensor, requires_grad: bool) -> Tensor:
            # A Parameter, so that it is found among those that served only rows with no target.
            flight.received.append(nn.Parameter(view) if requires_grad else view)
            return flight.received[-1]

        with torch_private.modes_off():
            return serialization.unpack(flat, self.world.device, as_leaf)

    def _write(self, packed: serialization.Packed, stage: int) -> Tensor:
        with torch_private.modes_off(), torch.no_grad():
            return packed.write(self.sizes[stage], self.world.device)

    def _end(self, took_part: bool) -> None:
        self.end_pass(took_part and self.error is None)
        self.world.last_progress = time.monotonic()

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except WorkerError:
            raise
        except Exception as error:
            self.error = error
            self._in_flight.clear()
