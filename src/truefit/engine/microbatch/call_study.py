"""Whether one call of a module can run in micro-batches: its rows stay apart, and its result is its one effect."""

import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks

from truefit.core import auxiliary, rounding
from truefit.core.absent import is_dense
from truefit.core.copy_on_write import weights_guarded
from truefit.core.failures import is_out_of_memory, unless_out_of_memory
from truefit.core.randomness import RandomState
from truefit.core.state import Snapshot, reached_by
from truefit.engine.device_asserts import checked_on_host
from truefit.engine.gradients import nodes_under, silence_hooks
from truefit.engine.microbatch.call_parts import Arguments, Dims, joined, tensors_in
from truefit.engine.microbatch.masks import Draw
from truefit.engine.microbatch.self_check import BOOST, errors_between, projection, sketch_of
from truefit.engine.microbatch.study import Prepared, Room, Study, Subject, study
from truefit.engine.quiet import Quiet
from truefit.engine.tracing.sites import Site, Sites, first_different

_MOST_SAMPLES = 4
_A_FLIPPED_RELU = 2e-2  # how far rounding can move a gradient on a few rows, below float64


@dataclass
class Cut:
    """How a call is split. It holds while the call makes no torch call but those in `sites`."""

    dims: Dims
    output_dims: Dims
    output_ndims: list[int]
    draws: list[Draw]
    sites: set[Site]


class _Whole(Exception):
    """The call cannot be cut along these dimensions."""


class _HasEffect(Exception):
    """The call cannot be cut at all."""


def snapshot_of(modules: list[nn.Module], device: torch.device, data: Any = None) -> Snapshot:
    """All that a call can be seen to change. transformers collects hidden states in a context variable."""
    others = [*contextvars.copy_context().values(), auxiliary.all_registries()]
    return Snapshot(modules, device, attributes=True, weights=True, outside=[reached_by(modules, data, others)])


def has_effects(start: Snapshot) -> bool:
    changed = any(not change.is_cache for outside in start.outside for change in outside.changes())
    changed = changed or start.rebound_weight() is not None or RandomState.capture().host_draws_since(start.random)
    return changed or start.has_other_tables() or any(start.attributes.changed()) or bool(start.buffers.first_change())


class CallStudy:
    """`rows` is how many are followed and compared, and `size` how many a micro-batch has."""

    def __init__(
        self, module: nn.Module, forward: Callable[..., Any], arguments: Arguments, room: Room, rows: int, size: int
    ) -> None:
        self._module, self._arguments, self._call = module, arguments, arguments.caller(forward)
        self._room, self._rows, self._size = room, rows, size

    def find(self, ways: list[Dims], compared: dict[Dims, int]) -> Cut | None:
        """`compared` has the rows at which each way has passed before. For more, as many as fit are compared too."""
        # These hooks hide the study from a checkpoint around the call.
        with saved_tensors_hooks(Tensor.detach, Tensor.detach), checked_on_host(self._room.device):
            for dims in ways:
                try:
                    rows = self._arguments.rows(dims)
                    cut = self._cut(dims, at_size=rows > compared.get(dims, 0))
                    compared[dims] = max(rows, compared.get(dims, 0))
                    return cut
                except _HasEffect:
                    return None
                except Exception as error:  # if the call fails on all its rows too, the step will show that
                    if is_out_of_memory(error):
                        raise
        return None

    def _cut(self, dims: Dims, *, at_size: bool) -> Cut:
        total = self._arguments.rows(dims)
        rows = min(self._rows, total)
        for start in range(0, total - rows + 1, max(total // _MOST_SAMPLES, 1)):
            found = study(Subject(functools.partial(self._visit, dims, start)), rows)
            if not found.tracker.inconclusive:
                break
        tracker, draws = found.tracker, [draw for draw in found.tracker.draws if draw is not None]
        if tracker.doubt or tracker.inconclusive or (self._room.device.type == "cpu" and draws != tracker.draws):
            raise _Whole
        output_dims = []
        for mark, shape, fewer in found.results:
            output_dims.append(dim := tracker.dim_of_rows(shape, fewer, mark.owners))
            if mark.kind or (dim is None and (shape != fewer or mark.owners is not None)):
                raise _Whole
        if all(dim is None for dim in output_dims):
            raise _Whole
        cut = Cut(dims, tuple(output_dims), [len(shape) for _, shape, _ in found.results], draws, tracker.sites)
        first = 1 if self._size <= 2 else rows // 2
        self._compare_gradients(cut, start, [first, rows - first], has_hooks=tracker.has_hooks)
        if at_size:
            self._compare_at_size(cut, found, total)
        return cut

    def _visit(self, dims: Dims, start: int, rows: int, use: Callable[[Prepared], None]) -> None:
        tensors = self._arguments.sample(dims, start, rows)
        marked = [(tensor, dim) for tensor, dim in zip(tensors, dims, strict=True) if dim is not None]

        def run() -> list[Tensor]:
            if not all(map(is_dense, results := tensors_in(self._call(tensors)))):
                raise _HasEffect
            return results

        with self._trial():
            use(Prepared(marked, run))

    def _compare_gradients(self, cut: Cut, start: int, sizes: list[int], *, has_hooks: bool) -> None:
        """For what the Tracker cannot see, such as a gradient that is scaled by the number of rows."""
        tensors, quiet = self._arguments.sample(cut.dims, start, sum(sizes)), Quiet()
        sketches, custom = [], has_hooks
        for parts in ([sum(sizes)], sizes):
            with self._trial(), quiet:
                results = tensors_in(self._in_parts(cut, tensors, parts))
                found = {f"result {number}": sketch_of(result.detach()) for number, result in enumerate(results)}
                gradients = {}
                if (loss := projection(results, None)).requires_grad:
                    nodes = nodes_under(loss)
                    custom |= any(isinstance(node, BackwardCFunction) for node in nodes)
                    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
                    seed = torch.full_like(loss, 1 if torch.float16 in quiet.dtypes else BOOST)
                    # What the call closes over may be part of the step's graph.
                    with ExitStack() as stack:
                        silence_hooks(leaves, stack)
                        each = zip(leaves, torch.autograd.grad(loss, leaves, seed, retain_graph=True), strict=True)
                    gradients = {str(id(leaf)): sketch_of(gradient) for leaf, gradient in each}
                    del nodes, each
                sketches.append((found, gradients))
                del results, loss
        epsilon = rounding.coarsest_epsilon(quiet.dtypes)
        allowed = rounding.tolerance(epsilon)
        loose = allowed if custom or epsilon < torch.finfo(torch.float32).eps else max(allowed, _A_FLIPPED_RELU)
        for expected, found, most in zip(*sketches, (allowed, loose), strict=True):
            if (expected or found) and not all(error <= most for error in errors_between(expected, found).values()):
                raise _Whole

    def _compare_at_size(self, cut: Cut, found: Study, total: int) -> None:
        """The first and the last micro-batch must give what they give among as many rows as fit."""
        if (rows := min(total, found.rows_that_fit(self._room, self._size))) <= self._size:
            return
        quiet, many, few = Quiet(), Sites(), Sites()
        with unless_out_of_memory(), self._trial(), found.forward_only(self._room), quiet:
            tensors = self._arguments.sample(cut.dims, 0, rows)
            with many:
                whole = self._call(tensors)
            many.log.note_custom_nodes(nodes_under(*tensors_in(whole)))
            for start, count in ((0, min(self._size, 2)), (rows - self._size, self._size)):
                tensors = self._arguments.sample(cut.dims, start, count)
                with few:
                    part = self._call(tensors)
                few.log.note_custom_nodes(nodes_under(*tensors_in(part)))
                part = joined([part], cut.output_dims, cut.output_ndims)
                for expected, result, dim in zip(tensors_in(whole), tensors_in(part), cut.output_dims, strict=True):
                    each = 0 if dim is None else expected.shape[dim] // rows
                    expected = expected if dim is None else expected.narrow(dim, start * each, count * each)
                    errors = errors_between(*({"result": sketch_of(t.detach())} for t in (expected, result)))
                    if not errors["result"] <= rounding.tolerance(rounding.coarsest_epsilon(quiet.dtypes)):
                        raise _Whole
            if first_different(many.log.sites, few.log.sites) or few.log.first_other_number(many.log):
                raise _Whole

    def _in_parts(self, cut: Cut, tensors: Sequence[Tensor], sizes: list[int]) -> Any:
        parts = Arguments(tuple(tensors), {}).parts(cut.dims, sizes)
        return joined([self._call(part) for part in parts], cut.output_dims, cut.output_ndims)

    @contextmanager
    def _trial(self) -> Iterator[None]:
        arguments = self._arguments
        start = snapshot_of(list(self._module.modules()), self._room.device, (arguments.args, arguments.kwargs))
        try:
            with weights_guarded(self._module) as written:
                yield
                if written or has_effects(start):
                    raise _HasEffect
        finally:
            start.restore()
            torch.clear_autocast_cache()  # the step must not go backwards through a cast that was made here
