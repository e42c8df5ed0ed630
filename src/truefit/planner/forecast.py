"""The memory that a Plan will take, from the traces of a few rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from truefit.batches.batch import Batch
from truefit.core.plan import Plan
from truefit.core.state import modules_of
from truefit.data.source import Source
from truefit.engine.levers import levers_of
from truefit.engine.microbatch.splitter import rows_to_check
from truefit.engine.microbatch.study import Room
from truefit.engine.runner import Runner
from truefit.memory import gauge, heap, mps
from truefit.memory.footprint import Footprint
from truefit.memory.graph_trace import GraphTraces, Load
from truefit.memory.ledger import Ledger
from truefit.memory.optimizer import optimizer_memory, state_bytes
from truefit.memory.trace import Trace
from truefit.memory.weights import resident_weights, sparse_tables
from truefit.memory.worst_case import NoWorstCase, WorstCase
from truefit.offload.optimizer import state_of
from truefit.planner.batch_shape import BatchShape, fill_of
from truefit.planner.offloadable import Kinds, Offloadable
from truefit.planner.probes import Prober, Traces

# The holes in a heap, as shares of the peak of the blocks that it recycles and of all that a pass allocates in them.
# Fitted to the workloads of the benchmarks. No budget depends on them where the heap can be capped.
_HOLES_BY_PEAK, _HOLES_BY_TURNOVER, _HOLES_BY_TURNOVER_SPLIT, _MOST_HOLES = 0.24, 0.045, 0.21, 3
_GPU_HOLES = 0.1
_SEEN_SHARE = 0.9  # of a first probe of a large model. The rest is its graph, and the buffers of its kernels
MARGIN_SHARE, MARGIN = 0.02, 12_000_000


@dataclass(frozen=True)
class _Phase:
    """One moment that may be the peak. `holes` are the freed bytes that the allocator keeps."""

    gradients: float
    activations: float
    holes: float

    @property
    def size(self) -> float:
        return self.gradients + self.activations


class Forecast:
    """Footprints of plans on the BatchShapes that it has been shown. Call it inside `untouched`.

    Attributes:
        caches_gradients: whether a split batch has all its outputs in memory at once.
        split_calls: the modules whose calls are split, if the rest of the step runs on the whole batch.
    """

    def __init__(
        self, runner: Runner, budget: int, sources: Sequence[Source] = (), uncap: Callable[[], None] = lambda: None
    ) -> None:
        """`uncap` lets the allocator exceed the budget."""
        self._uncap = uncap
        self.budget, self.batch_shapes = budget, list[BatchShape]()
        self.caches_gradients, self.split_calls = False, set[nn.Module]()
        self.sources = sources
        self._runner, self._device = runner, runner.device
        self._prober, self._worst_case = Prober(runner, self._room), WorstCase()
        self._traces: dict[tuple[BatchShape, str], Traces] = {}
        self._graph_traces: dict[tuple[BatchShape, str], GraphTraces] = {}
        self._sparse = sparse_tables(runner.task.model)
        self._optimizer = optimizer_memory(runner.optimizer, self._sparse)
        self.offloadable = Offloadable(runner, self._optimizer)
        self._weights = resident_weights(modules_of(runner.task)) + self.offloadable.offloaded_weights()
        self._trained = [p for p in runner.gradients.parameters.values() if p.requires_grad and p not in self._sparse]
        self._runtime: int | None = None
        self._also_held = 0
        self._row_sizes: set[tuple[float, ...]] = set()

    def see(self, batch: Batch, *, validation: bool) -> None:
        """A batch of the data, which is kept as a BatchShape if no other covers it."""
        if not validation:
            self._row_sizes.add(tuple(size / batch.rows for size in batch.sizes))
        if not self.covers(batch, validation=validation) or (not self._traces and self._is_fuller(batch, validation)):
            self.add(BatchShape(batch, validation=validation))

    def _is_fuller(self, batch: Batch, validation: bool) -> bool:
        """Than one of its shape, whose place it then takes. Before the first probe, that costs none."""
        shape = validation, batch.rows, batch.sizes
        twins = [known for known in self.batch_shapes if (known.validation, known.rows, known.sizes) == shape]
        return any(sum(fill_of(batch)) > sum(twin.fill) for twin in twins)

    @property
    def reads_values(self) -> bool:
        """Whether a batch of a known shape may take more memory than it, if its rows are fuller."""
        return self._worst_case.reads_values

    @property
    def rows_are_alike(self) -> bool:
        """Whether those of all training batches that it has seen have one size."""
        return len(self._row_sizes) == 1

    @property
    def runs_twice(self) -> bool:
        """Whether a split batch goes forwards twice."""
        return self.caches_gradients or bool(self.split_calls)

    def largest(self) -> BatchShape:
        """That of training, if there is any."""
        return max(self.batch_shapes, key=lambda d: (not d.validation, d.rows, d.nbytes))

    def add(self, batch_shape: BatchShape) -> None:
        if (alike := next((known for known in self.batch_shapes if known.can_absorb(batch_shape)), None)) is not None:
            if alike.absorb(batch_shape):
                self._graph_traces = {key: found for key, found in self._graph_traces.items() if key[0] is not alike}
            return
        others = (
            known
            for known in self.batch_shapes
            if batch_shape.validation > known.validation or self._growth(batch_shape, known) > 1 + 1e-9
        )
        self.batch_shapes = [*others, batch_shape]

    def _growth(self, old: BatchShape, new: BatchShape) -> float:
        if not self.reads_values:
            return old.growth_to(new)
        return max(old.growth_to(new), old.fill_growth_to(new.fill) * max(new.rows / old.rows, 1))

    def covers(self, batch: Batch | BatchShape, *, validation: bool) -> bool:
        return any(known.covers(batch, validation=validation) for known in self.batch_shapes)

    def has_room_for(self, batch_shape: BatchShape, plan: Plan) -> bool:
        """Whether a larger batch fits without being probed: it would if memory grew with the square of its size."""
        growths = [
            self._growth(known, batch_shape)
            for known in self.batch_shapes
            if known.validation <= batch_shape.validation
        ]
        if not growths or (footprint := self.footprint(plan)) is None:
            return False
        fixed = footprint.runtime + footprint.weights + footprint.optimizer
        return fixed + (footprint.bound - fixed) * min(growths) ** 2 <= self.budget

    def take_stock(self, also_held: int = 0) -> None:
        """The runtime's share is measured anew. `also_held` is the bytes of batches that the caller has in hand."""
        self._runtime, self._also_held = None, also_held

    def trace(
        self, batch_shape: BatchShape, plan: Plan, rows: int | Load, *, between_calls: bool = False
    ) -> Trace | None:
        """The pass of so many rows, or of such graphs. None if it does not fit and its size cannot be told.

        `between_calls` leaves out what split calls allocate for themselves.
        """
        probed = self._probed(batch_shape, plan)
        key = (batch_shape, repr(probed) + " between calls" * between_calls)
        self._prober.hidden = self.split_calls if between_calls else set()
        if batch_shape.graphs is not None:
            if key not in self._graph_traces:
                self._graph_traces[key], self._runtime = self._prober.trace_graphs(batch_shape, probed), None
            return self._graph_traces[key].of(rows if isinstance(rows, Load) else batch_shape.graphs.most(rows))
        assert not isinstance(rows, Load)
        if key not in self._traces:
            self._traces[key] = self._probe(batch_shape, probed, self._expected(batch_shape, key[1]))
            self._runtime = None  # a first pass loads kernels and their buffers
        return self._traces[key].of(rows)

    def _probe(self, batch_shape: BatchShape, plan: Plan, expected: float) -> Traces:
        """For the worst case of all that depends on values, if the code can bear that."""
        prober, case = self._prober, self._worst_case
        prober.ledger, case.failures = case.ledger, 0
        try:
            traces = prober.trace(batch_shape, plan, expected=expected)
        except (NoWorstCase, Exception):
            if not case.failures:
                raise
        else:
            if case.routes and {2, 3} <= traces.by_rows.keys():  # which have the same rows, and so the same experts
                traces.by_rows.pop(1, None)
            return traces
        finally:
            prober.ledger = Ledger
        case.is_assumed = False
        return self._probe(batch_shape, plan, expected)

    @property
    def assumes_the_worst(self) -> bool:
        return self._worst_case.is_assumed

    def size_by_rows(self) -> bool:
        """From now on rows are taken as they come, and not for their worst case. False if that changes nothing."""
        case = self._worst_case
        if has_mattered := case.is_assumed and case.matters:
            case.is_assumed, self._traces = False, {}
        return has_mattered

    def footprint(self, plan: Plan, *, rows: int | None = None, trained_share: float = 1) -> Footprint | None:
        """The peak under a plan, or None if it is too large to be told.

        `rows` cuts the batches down to so many. `trained_share` supposes that only so much of the weights train.
        """
        phases: list[_Phase] = []
        for batch_shape in self.batch_shapes:
            if (
                found := self._phases(batch_shape, plan, min(batch_shape.rows, rows or batch_shape.rows), trained_share)
            ) is None:
                return None
            phases += found
        batch = max(batch_shape.nbytes for batch_shape in self.batch_shapes)
        gradients, kinds = max(phase.gradients for phase in phases), plan.offload
        phases += [
            _Phase(gradients, self.offloadable.in_a_step(kinds) * trained_share, 0),
            _Phase(0, batch, 0),
        ]  # the step; collating
        peak = max(phases, key=lambda phase: phase.size)
        footprint = Footprint(
            runtime=self._runtime_share() + self._lasting_bytes(plan),
            weights=self._weights_under(kinds),
            gradients=round(peak.gradients),
            optimizer=round(self._state_under(kinds) * trained_share),
            activations=round(peak.activations),
            data=self._data(batch, plan),
            allocator=0,
            returned=0,
            bound=0,
        )
        slack = round(max(phase.holes for phase in phases))
        bound = round(footprint.total * (1 + MARGIN_SHARE)) + MARGIN
        if not heap.is_adjustable(self._device):
            return replace(footprint, allocator=slack, bound=bound + 2 * slack)
        # A heap is made to hand its holes back when it nears the budget, which a lean one has hardly any of.
        reserve = heap.reserve(self.budget)
        bound += min(2 * slack, reserve)
        kept = slack if bound > self.budget else min(slack, max(self.budget - reserve - footprint.total, 0))
        return replace(footprint, allocator=kept, returned=slack - kept, bound=bound)

    def footprint_beyond_budget(self, plan: Plan) -> Footprint | None:
        """For a plan that does not fit. If nothing of it could be traced, one row runs in what the machine has."""
        if (footprint := self.footprint(plan)) is None:
            if self._device.type != "cpu":  # a CPU's cap refuses nothing
                self._uncap()
            self._traces = {key: traces for key, traces in self._traces.items() if traces.by_rows}
            self._graph_traces = {key: traces for key, traces in self._graph_traces.items() if traces.conclusive}
            self._prober = Prober(self._runner, self._room, least_room=gauge.free(self._device) / 2)
            footprint = self.footprint(plan)
        return footprint

    def offloaded_activations(self, plan: Plan) -> float:
        """The bytes of the largest micro-batch's, as far as its plan has been probed."""
        shapes = [shape for shape in self.batch_shapes if not shape.validation and "activations" in plan.offload]
        sizes = [(shape, min(plan.micro_batch or shape.rows, shape.rows)) for shape in shapes]
        found = [(self._traces.get((shape, repr(self._probed(shape, plan)))), rows) for shape, rows in sizes]
        return max((trace.offloaded[0] for traces, rows in found if traces and (trace := traces.of(rows))), default=0)

    def floor(self, kinds: Kinds) -> float:
        """What no plan that offloads these goes below. It takes no probe."""
        trains = not all(batch_shape.validation for batch_shape in self.batch_shapes)
        gradients = sum(p.nbytes for p in self._trained) * self.offloadable.kept("gradients", kinds)
        step = (gradients + self.offloadable.in_a_step(kinds)) * trains
        return self._runtime_share() + self._weights_under(kinds) + self._state_under(kinds) + step

    def settle(self, kinds: Kinds) -> None:
        """Puts the weights where probes of such plans need them, but loads none that have no room."""
        offloading, before = self._runner.offloading, self.offloadable.offloaded_weights()
        offloading.settle(kinds, loads=self.floor(kinds) < self.budget)
        if kinds or self.offloadable.offloaded_weights() != before:
            self._runtime = None

    def _probed(self, batch_shape: BatchShape, plan: Plan) -> Plan:
        """So much of the plan as shows in a trace."""
        validation = batch_shape.validation
        offload = {"weights", *["activations"] * (not validation)}.intersection(plan.offload)
        probed = Plan(precision=plan.precision, recompute=not validation and plan.recompute, offload=tuple(offload))
        for lever in levers_of(plan):
            if lever.is_probed(self._runner.task, validation=validation, caches_gradients=self.caches_gradients):
                probed = lever.switched(probed)
        return probed

    def _weights_under(self, kinds: Kinds) -> int:
        return self._weights - self.offloadable.sizes["weights"] * ("weights" in kinds)

    def _state_under(self, kinds: Kinds) -> float:
        held = 0 if "optimizer" in kinds else sum(t.nbytes for t in state_of(self._runner.optimizer) if not t.is_sparse)
        return max(self._optimizer.state * self.offloadable.kept("optimizer", kinds), held)

    def allow_for(self, peak: int, plan: Plan) -> None:
        """From now on the plan is forecast to take that much. What the traces do not show is put down to the rows."""
        if (footprint := self.footprint(plan)) is None:
            return
        fixed = footprint.runtime + footprint.weights + footprint.optimizer + footprint.data
        shortfalls = (
            (peak - fixed - max(phase.size for phase in self._phases(shape, plan, shape.rows, 1) or ()))
            / min(plan.micro_batch or shape.rows, shape.rows)
            for shape in self.batch_shapes
        )
        self._runner.unforeseen += max(min(shortfalls), 0)

    def fits(self, plan: Plan, *, rows: int | None = None) -> bool:
        footprint = self.footprint(plan, rows=rows)
        return footprint is not None and footprint.bound <= self.budget

    def _phases(self, batch_shape: BatchShape, plan: Plan, rows: int, trained_share: float) -> list[_Phase] | None:
        phases = []
        for count, split in _passes(batch_shape, plan, rows):
            if (trace := self.trace(batch_shape, plan, count)) is None:
                return None
            live = trace.live() + self.offloadable.in_a_pass(plan.offload)
            live += self._runner.unforeseen * (count if isinstance(count, int) else min(plan.micro_batch or rows, rows))
            gradients = trace.gradients * trained_share * self.offloadable.kept("gradients", plan.offload)
            if not batch_shape.validation:
                live = live + sum(lever.pass_bytes(trace, self._device) for lever in levers_of(plan))
            if split:
                gradients = np.full_like(gradients, gradients[-1] * self._accumulator_width())
            gradients = gradients + self._unseen_gradients(batch_shape, plan, rows, trace) * trained_share
            if split and self.caches_gradients and (whole := self.trace(batch_shape, plan, rows)) is not None:
                start, end = whole.loss_span
                loss = whole.live()[start : end + 1] if end > start else whole.live()[start:]
                phases.append(_Phase(0, 2 * whole.output[0] + loss.max() - loss[0], 0))
                live = live + 3 * whole.output[0]
            if split and self.split_calls:
                if (between := self.trace(batch_shape, plan, rows, between_calls=True)) is None:
                    return None
                live = live + between.peak()
            if split and self._device.type == "cpu" and not (plan.trim or batch_shape.validation or batch_shape.graphs):
                kept, at_once = trace.drawn * rows / min(plan.micro_batch or rows, rows)
                live = live + min(kept, Room(self._device, self.budget).for_masks()) + at_once
            at = int((live + gradients).argmax())
            phases += [_Phase(gradients[at], live[at], self._holes(trace, plan, split)), _Phase(gradients[-1], 0, 0)]
        return phases

    def _unseen_gradients(self, batch_shape: BatchShape, plan: Plan, rows: int, trace: Trace) -> float:
        """Those of experts that no row of a probe went to, and sparse ones, which grow with the whole batch."""
        if batch_shape.validation or batch_shape.graphs:
            return 0
        idle = max(sum(p.nbytes for p in self._trained) - trace.gradients[-1], 0) * self._worst_case.routes
        two, three = (self.trace(batch_shape, plan, count) if self._sparse else None for count in (2, 3))
        of_a_row = max(three.gradients[-1] - two.gradients[-1], 0) if two and three else 0
        # A sparse gradient is copied as it is added to, and for its norm.
        return float(idle * self.offloadable.kept("gradients", plan.offload) + 2 * rows * of_a_row)

    def _holes(self, trace: Trace, plan: Plan, split: bool) -> float:
        if self._device.type == "mps":  # the bound counts holes twice
            return _GPU_HOLES * trace.peak() + mps.unused_heap(trace.size.max(initial=0)) / 2
        if self._device.type != "cpu":
            return _GPU_HOLES * trace.peak()
        threshold = heap.THRESHOLDS[plan.heap if heap.is_adjustable(self._device) else None]
        gradients = sum(p.nbytes for p in self._trained if p.nbytes < threshold) if trace.gradients[-1] else 0
        peak, turnover = trace.live(below=threshold).max() + gradients, trace.size[trace.size < threshold].sum()
        by_turnover = _HOLES_BY_TURNOVER_SPLIT if split else _HOLES_BY_TURNOVER
        return float(min(_HOLES_BY_PEAK * peak + by_turnover * turnover, _MOST_HOLES * peak))

    def _accumulator_width(self) -> int:
        """16-bit gradients add up in float32, beside those of the micro-batch in hand."""
        return 3 if any(parameter.element_size() == 2 for parameter in self._trained) else 1

    def _data(self, batch: int, plan: Plan) -> int:
        if self._device.type != "cpu":
            # Copies on a side stream have a pool of their own. The host waits for each loss, which bounds it.
            return 2 * batch if plan.prefetch and self._device.type == "cuda" else 0
        workers = workers_share(self._runner, self.sources, batch)
        return batch + sum(batch_shape.held for batch_shape in self.batch_shapes) + workers

    def _runtime_share(self) -> int:
        if self._runtime is None:
            self._runner.offloading.tier.release()
            heap.release(self._device)
            batches = (
                self._also_held + sum(batch_shape.held for batch_shape in self.batch_shapes)
                if self._device.type == "cpu"
                else 0
            )
            known = self._weights - self.offloadable.offloaded_weights() + state_bytes(self._runner.optimizer) + batches
            self._runtime = max(gauge.used(self._device) - known, 0)
        return self._runtime

    def _lasting_bytes(self, plan: Plan) -> int:
        task, alike = self._runner.task, self.rows_are_alike
        return sum(lever.lasting_bytes(task, plan, self._device, rows_are_alike=alike) for lever in levers_of(plan))

    def _room(self) -> float:
        heap.release(self._device)
        room = (self.budget - MARGIN) / (1 + MARGIN_SHARE) - gauge.used(self._device)
        if self.offloadable.offloaded_weights():
            return (room - self.offloadable.in_a_pass(("weights",))) * _SEEN_SHARE
        return room

    def _expected(self, batch_shape: BatchShape, probed: str) -> float:
        """What one row of a new BatchShape may take, from those of smaller ones. Attention grows with the square."""
        guesses = [
            trace.peak() * known.growth_to(batch_shape) ** 2
            for (known, key), traces in self._traces.items()
            if key == probed and known.validation <= batch_shape.validation and (trace := traces.of(1))
        ]
        return min((guess for guess in guesses if guess < math.inf), default=0)


def _passes(batch_shape: BatchShape, plan: Plan, rows: int) -> list[tuple[int | Load, bool]]:
    """What goes through the model at once, in an update and in its check, and whether it is a micro-batch."""
    size, graphs = min(plan.micro_batch or rows, rows), batch_shape.graphs
    whole = size == rows
    if whole and graphs is not None and rows > 1:
        whole = graphs.most(rows, plan).reaches(graphs.most(rows))
    if whole or batch_shape.uncuttable:
        return [(rows, False)]
    checked = min(rows, rows_to_check(1 if plan.limits_graphs else size, plan.check_rows))
    if graphs is None:
        return [(max(size, checked - 1), True), (checked, False)]
    return [
        (graphs.most(size, plan), True),
        (graphs.checked(max(checked - 1, 1), plan), True),
        (graphs.checked(checked, plan), False),
    ]


def workers_share(runner: Runner, sources: Sequence[Source], batch: int) -> int:
    """What the loader processes take of a CPU's budget, with batches of so many bytes."""
    # A forked worker keeps the pages of the weights as they were when it started, and later ones the optimizer's too.
    trained = sum(p.nbytes for p in runner.gradients.parameters.values() if p.requires_grad)
    return sum(
        source.workers * (source.worker_bytes + 2 * batch)
        + source.prefetched * batch
        + trained * (3 if source.validation else 1)
        for source in sources
        if source.workers
    )


def is_surely_small(model: nn.Module, batch: Batch, room: int) -> bool:
    """Whether a plain update fits so easily that no probe is needed: it would if every layer saw every input."""
    parameters = list(model.parameters())
    widths = sum(len(parameter) for parameter in parameters if parameter.ndim)
    return 10 * sum(batch.sizes) * (widths + 10) + 8 * sum(parameter.nbytes for parameter in parameters) < room / 4
