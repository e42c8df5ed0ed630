"""Tracing a few rows through the Engine, without ever running what is not expected to fit."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truefit.batches.batch import Batch
from truefit.core import tree
from truefit.core.absent import is_dense
from truefit.core.copy_on_write import weights_guarded
from truefit.core.errors import TruefitError
from truefit.core.failures import is_about_shapes, is_out_of_memory
from truefit.core.modes import modes_tried
from truefit.core.plan import Plan
from truefit.core.protocols import roots_of
from truefit.core.state import Snapshot, modules_of
from truefit.core.structure import forward_replaced
from truefit.core.torch_private import faked
from truefit.distributed.mesh import Retry
from truefit.engine.levers import levers_of
from truefit.engine.microbatch.call_parts import map_output
from truefit.engine.probe_runner import ProbeRunner
from truefit.engine.runner import Runner, retry
from truefit.integrations.pyg.sizes import NODES
from truefit.memory import heap
from truefit.memory.graph_trace import GraphTraces, Load
from truefit.memory.ledger import Ledger, OverLimit
from truefit.memory.products import ProductsSkipped
from truefit.memory.repeats import RUNS
from truefit.memory.trace import Trace, extend
from truefit.planner.batch_shape import BatchShape
from truefit.planner.few_blocks import FewBlocks, worth_skipping

_FEW_ROWS, _MORE_ROWS = (1, 2, 3), (4, 6, 8)
_ROWS_WHERE_SQUARES_MATTER = 128


@dataclass
class Traces:
    """The traces of one BatchShape. From `too_many` rows on, the pass ran out of memory."""

    by_rows: dict[int, Trace] = field(default_factory=dict)
    too_many: float = math.inf

    def of(self, rows: int) -> Trace | None:
        return extend(self.by_rows, rows) if self.by_rows and rows < self.too_many else None


class Prober:
    """Real passes are the rule: they work for every model, and leave no fake tensor in a cache of the user's.

    Attributes:
        hidden: modules whose calls show in a trace with their arguments and results alone.
        ledger: makes that of a pass, given its limit.
        blocks: those that need not all run.
    """

    def __init__(self, runner: Runner, room: Callable[[], float], least_room: float = 0) -> None:
        """`least_room` is granted to the smallest pass that works, and only if it cannot be faked."""
        self._runner, self._room, self._least_room = runner, room, least_room
        self.hidden: set[nn.Module] = set()
        self.ledger: Callable[[float], Ledger] = Ledger
        self.blocks = worth_skipping(runner.task.model)

    def trace(self, batch_shape: BatchShape, plan: Plan, *, expected: float = 0) -> Traces:
        """`expected` is what one row may take, if something is known of it."""
        runner, traces = ProbeRunner(self._runner, plan), Traces()
        for rows in () if batch_shape.uncuttable else self._counts(batch_shape, traces):
            if (known := traces.of(rows)) is not None:
                expected = known.peak()
            try:
                trace = self._trace(runner, batch_shape, batch_shape.stand_in(rows), expected, first=not traces.by_rows)
            except Exception as error:
                if is_out_of_memory(error):
                    traces.too_many = rows
                    return traces
                if rows == batch_shape.rows or isinstance(error, TruefitError):  # any other may be for want of rows
                    raise
            else:
                if trace is None:
                    return traces
                traces.by_rows[rows] = trace
        if not traces.by_rows:  # the code takes whole batches only
            try:
                if trace := self._trace(runner, batch_shape, batch_shape.stand_in(batch_shape.rows), None, first=True):
                    traces.by_rows[batch_shape.rows] = trace
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        return traces

    def trace_graphs(self, batch_shape: BatchShape, plan: Plan) -> GraphTraces:
        """Small graphs first, which tell whether the largest may run."""
        assert batch_shape.graphs is not None
        runner, traces = ProbeRunner(self._runner, plan), GraphTraces()
        for probe in batch_shape.graphs.probes:
            if not self._add(runner, batch_shape, probe, traces) and probe.graph_sizes is not None and probe.rows == 2:
                self._add(runner, batch_shape, probe.take([int(probe.graph_sizes.counts[:, NODES].argmax())]), traces)
        if not traces.probes and not traces.too_large:  # the code takes whole batches only
            self._add(runner, batch_shape, batch_shape.stand_in(batch_shape.rows), traces)
        return traces

    def _add(self, runner: ProbeRunner, batch_shape: BatchShape, probe: Batch, traces: GraphTraces) -> bool:
        """False says that it does not fit."""
        assert probe.graph_sizes is not None
        load = Load.of(probe.graph_sizes)
        if any(map(load.reaches, traces.too_large)):
            return False
        expected = known.peak() if (known := traces.of(load)) else 0
        try:
            trace = self._trace(runner, batch_shape, probe, expected, first=known is None or expected <= self._room())
        except Exception as error:
            if probe.rows < batch_shape.rows and is_about_shapes(error):
                return True
            if not is_out_of_memory(error):
                raise
            trace, expected = None, 0
        if trace is not None:
            traces.add(load, trace)
        elif expected <= self._room():  # it takes more than the smaller ones let on
            traces.too_large.append(load)
        return trace is not None

    @staticmethod
    def _counts(batch_shape: BatchShape, traces: Traces) -> Iterator[int]:
        yield from _FEW_ROWS[: batch_shape.rows]
        # A single row often takes other operators, and it takes three alike to see what grows with the square.
        found = traces.by_rows
        if (
            batch_shape.rows >= _ROWS_WHERE_SQUARES_MATTER
            and 3 in found
            and not found.get(1, found[3]).same_operators(found[3])
        ):
            yield 4
        elif len(found) < len(_FEW_ROWS):  # the rows may have to come in pairs
            yield from (rows for rows in _MORE_ROWS if rows <= batch_shape.rows and len(found) < len(_FEW_ROWS))

    def _trace(
        self, runner: ProbeRunner, batch_shape: BatchShape, micro_batch: Batch, expected: float | None, *, first: bool
    ) -> Trace | None:
        """None if it does not fit and cannot be faked. With nothing `expected`, faking is tried first."""
        room = self._room()
        hopeful = expected is not None and expected * (RUNS / len(self.blocks) if self.blocks else 1) <= room
        trace = (self._real(runner, micro_batch, batch_shape, room) if hopeful else None) or self._fake(
            runner, micro_batch, batch_shape
        )
        if trace is None and first and (not hopeful or self._least_room > room):
            return self._real(runner, micro_batch, batch_shape, max(room, self._least_room))
        return trace

    def _real(self, runner: ProbeRunner, micro_batch: Batch, batch_shape: BatchShape, room: float) -> Trace | None:
        record = partial(_record, runner, micro_batch, self, backward=not batch_shape.validation, limit=room)
        try:
            # A pass through a model that does not fit takes minutes. An accelerator is given no made-up values.
            if "weights" in runner.plan.offload and runner.device.type == "cpu":
                with suppress(Exception), ProductsSkipped():  # code that needs the values is run with them
                    return record()
            return record()
        except OverLimit:
            pass
        heap.release(runner.device, collect=True)
        return None

    def _fake(self, runner: ProbeRunner, micro_batch: Batch, batch_shape: BatchShape) -> Trace | None:
        if runner.plan.offload or not all(lever.can_be_faked for lever in levers_of(runner.plan)):
            return None
        try:
            return _record(runner, micro_batch, self, backward=not batch_shape.validation, limit=None)
        except Exception:  # code that reads values cannot be faked, and fails in many ways
            return None


@contextmanager
def trial(runner: Runner, *, validation: bool = False) -> Iterator[None]:
    """A pass that leaves buffers, attributes, modes, random state and gradients as they were, and warns of nothing."""
    modules = modules_of(runner.task)
    start = Snapshot.of(runner.task, runner.device)
    evaluated = list(roots_of(runner.task).values()) if validation else []
    with runner.gradients.aside(then_add=False), runner.gradients.hooks_silenced():
        runner.gradients.include(start.leaves())
        try:
            with modes_tried(modules, evaluated, training=False), warnings.catch_warnings(action="ignore"):
                yield
        finally:
            runner.gradients.clear()
            start.restore()


@contextmanager
def _calls_hidden(modules: set[nn.Module], ledger: Ledger) -> Iterator[None]:
    """As around a split call: its arguments are copied and kept, and its results are there twice as they are joined."""
    kept: list[Any] = []

    def copied(tensor: Tensor) -> Tensor:
        return tensor.split(len(tensor))[0].clone() if is_dense(tensor) and tensor.ndim and len(tensor) else tensor

    def call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree.map_tensors(copied, (args, kwargs))
        kept.append((args, kwargs) if torch.is_grad_enabled() else None)
        with ledger.hiding():
            output = forward(*args, **kwargs)
        return map_output(Tensor.clone, map_output(Tensor.clone, output))

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(forward_replaced(module, wraps(module.forward)(partial(call, module.forward))))
        yield


def _record(runner: ProbeRunner, micro_batch: Batch, prober: Prober, *, backward: bool, limit: float | None) -> Trace:
    """With no `limit`, the tensors are fake."""
    model = runner.task.model

    def attempt() -> Trace:
        ledger = prober.ledger(math.inf if limit is None else limit)
        few = FewBlocks(prober.blocks, lambda: (*ledger.now(), runner.offloaded_activations()))
        with (
            trial(runner, validation=not backward),
            faked() if limit is None else weights_guarded(model),
            nullcontext() if limit is None else heap.set_to(runner.device, "lean"),
            ledger.following(model, runner.gradients.parameters.values()),
            _calls_hidden(prober.hidden, ledger),
        ):
            runner.rehearse(micro_batch, backward=backward, audit=limit is not None, around_blocks=few.skipped)
            trace = replace(ledger.trace(), offloaded=np.array([float(runner.offloaded_activations())]))
        if (whole := few.of_all(trace)) is None:
            prober.blocks = None
            raise Retry
        return whole

    return retry(attempt)
