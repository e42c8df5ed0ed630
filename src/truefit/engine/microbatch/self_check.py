"""The Engine's check on itself: a few rows, whole and in unequal micro-batches, must give the same gradients."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from truefit.batches.batch import Batch
from truefit.core import rounding, tree
from truefit.core.copy_on_write import weights_guarded
from truefit.core.errors import Unsplittable, WorkerError
from truefit.core.randomness import RandomState
from truefit.core.state import Attributes, Snapshot, modules_of
from truefit.distributed.mesh import Mesh
from truefit.engine.device_asserts import checked_on_host
from truefit.engine.gradients import Gradients, no_gradient_error
from truefit.engine.microbatch.leftovers import Leftovers, leftovers
from truefit.engine.microbatch.method import Logs, Method, Observer
from truefit.engine.quiet import Quiet

_SKETCH_WIDTH = 4093  # prime, so that it lines up with no row of a weight
BOOST = 2.0**10  # so that a hook which clips large gradients, and would clip each micro-batch's, does so here
_LOSS = "the loss"
_OTHER = "the "  # starts no name of a parameter

Sketches = dict[str, Tensor]


def check(
    method: Method,
    sample: Batch,
    cut: int,
    gradients: Gradients | None,
    scale: float,
    trim: Callable[[Batch], Batch] = lambda micro_batch: micro_batch,
    *,
    boosted: bool = True,
) -> bool:
    """Refuses a method that gets the sample wrong when it is cut in two before row `cut`, and trimmed.

    False says that the sample showed nothing, having no target. With no `gradients` it compares the losses alone.
    A `boosted` gradient shows clipping, and hides one that bypasses the loss, which the Tracker looks for.
    It leaves no trace.
    """
    objective, mesh = method.objective, method.objective.mesh
    start = Snapshot.of(objective.task, objective.device)
    attributes, quiet = Attributes(modules_of(objective.task)), Quiet()
    left_by_whole: Leftovers = {}
    left_by_parts: Leftovers = {}
    whole_logs: Logs = {}

    @contextmanager
    def trial(left: Leftovers | None = None) -> Iterator[None]:
        try:
            with weights_guarded(objective.task.model) as written:
                with quiet:
                    yield
                if left is not None:
                    left.update(leftovers(objective.task.model, attributes, dict(written)))
        finally:
            start.restore()
            if gradients is not None:
                gradients.clear()

    with trial():
        method.study(sample)
    if method.tolerant:
        return True
    if boosted and not any(mesh.gather(torch.float16 in quiet.dtypes)):
        scale *= BOOST
    studied, method = method, method.for_check()

    def whole(jitter: float = 0, factor: float = 1) -> Sketches:
        def visit(batch: Batch) -> Logs:
            loss = (outcome := method.objective.run(batch)).loss()
            if gradients is not None and loss.isfinite():
                if not loss.requires_grad:
                    raise no_gradient_error()
                (loss * (scale * factor)).backward(retain_graph=gradients.follow([loss]))
            return outcome.numbers(loss)

        with (
            trial(None if jitter else left_by_whole),
            rounding.jittered(objective.task.model, jitter) if jitter else nullcontext(),
        ):
            logs = mesh.run(sample, visit, backward=None if gradients is None else gradients.add)
            if gradients is not None:
                gradients.finish()
                gradients.multiply(1 / factor)
            whole_logs.update({} if jitter else logs)
            return sketches_of(logs["loss"], gradients, mesh)

    quiet.dtypes.clear()
    expected = whole()
    if any(mesh.gather(quiet.silenced)) and not _shows_something(expected):
        quiet.low = True
        with trial():
            studied.study(sample)
        expected = whole()
    epsilon = max(mesh.gather(rounding.coarsest_epsilon(quiet.dtypes)))
    if not _finite(expected):
        return False
    with trial(left_by_parts):
        micro_batches = [trim(sample.take(rows)) for rows in (slice(cut), slice(cut, None))]
        if gradients is None:
            logs, found = {}, sketches_of(method.forward(sample, micro_batches, Observer()).loss, None, mesh)
        else:
            logs = method.backward(sample, micro_batches, gradients, scale)
            found = sketches_of(logs.get("loss"), gradients, mesh)
        host_draws = RandomState.capture().host_draws_since(start.random)

    if objective.precision == "fp16" and not _finite(found):  # an overflow, which lowers the scale
        return False
    errors = errors_between(expected, found)
    allowed = rounding.tolerance(epsilon)
    errors = {name: error for name, error in errors.items() if error > allowed}
    for sign, factor in rounding.NUDGES:
        if errors:
            noise = errors_between(expected, whole(sign * epsilon, factor))
            errors = {name: error for name, error in errors.items() if error > allowed + 2 * noise.get(name, 0)}
    if errors:
        raise _refusal(errors, sample.rows, host_draws)
    for name in logs.keys() - {"loss"}:
        if abs(logs[name] - whole_logs.get(name, math.inf)) > allowed * (abs(logs[name]) + 1e-2):
            raise Unsplittable(f"on {sample.rows} rows, the logged {name!r} differs between the whole and its parts")

    # Only the first replica has run the whole, and each of its stages knows of its own leftovers.
    suspects = [left for key, left in left_by_parts.items() if left.differs(left_by_whole.get(key), allowed)]
    suspects = suspects if mesh.replica == 0 else []
    named = [pair for own in mesh.gather([(left.name, left.is_weight) for left in suspects]) for pair in own]

    def is_read(*names: str) -> bool:
        try:
            with trial(), checked_on_host(objective.device):
                for suspect in suspects:
                    if suspect.name in names:
                        suspect.spoil()
                loss = mesh.run(sample, lambda batch: method.objective.run(batch).loss().item())
        except WorkerError:
            raise
        except Exception:  # no real run has such values
            return False
        return errors_between({_LOSS: expected[_LOSS]}, sketches_of(loss, None, mesh))[_LOSS] > allowed

    names = [name for name, _ in named]
    culprit = next((name for name, is_weight in named if is_weight), None)
    if culprit is None and names and is_read(*names):
        culprit = next(filter(is_read, names), names[0])
    if culprit is not None:
        raise Unsplittable(
            f"{culprit} is changed by each micro-batch, and later passes depend on it",
            "Keep a counter in a buffer, and make other changes in a callback's on_update.",
        )
    return _shows_something(expected)


def _finite(sketches: Sketches) -> bool:
    return all(sketch.isfinite().all() for sketch in sketches.values())


def _shows_something(sketches: Sketches) -> bool:
    return _finite(sketches) and any(s.any() for name, s in sketches.items() if name != _LOSS or len(sketches) == 1)


def sketches_of(loss: float | None, gradients: Gradients | None, mesh: Mesh) -> Sketches:
    """Each gradient folded into a few thousand sums, so that the check holds no second copy of them."""
    sketches = {_LOSS: torch.tensor([math.nan if loss is None else loss], dtype=torch.float64)}
    if gradients is not None:
        sketches |= {name: _folded(gradient) for name, gradient in gradients.named(once=True).items()}
        sketches |= {_OTHER + name: _folded(t.grad) for name, t in gradients.others().items() if t.grad is not None}
    return {name: sketch for own in mesh.gather(sketches) for name, sketch in own.items()}


def sketch_of(tensor: Tensor) -> Tensor:
    """The same for a result, which may hold infinities, as masked scores do."""
    return _folded(tensor if tensor.is_sparse else tensor.nan_to_num(nan=0, posinf=0, neginf=0))


def projection(output: Any, target: Any) -> Tensor:
    """A loss to which every element of the output matters, each in its own way."""
    terms = []
    for tensor in tree.tensors(output):
        if tensor.is_floating_point():
            pattern = torch.arange(tensor.numel(), device=tensor.device).remainder(1009).to(tensor.dtype)
            terms.append((tensor.nan_to_num(posinf=0, neginf=0).flatten() * pattern.mul(2.4).cos()).sum())
    return sum(terms[1:], terms[0]) if terms else torch.zeros(())


def _folded(tensor: Tensor) -> Tensor:
    if tensor.is_sparse:
        return _folded_sparse(tensor.coalesce())
    flat = tensor.flatten()
    flat = torch.view_as_real(flat.resolve_conj()).flatten() if flat.is_complex() else flat
    rest = len(flat) % _SKETCH_WIDTH
    folded = flat[rest:].reshape(-1, _SKETCH_WIDTH).sum(0, dtype=torch.promote_types(flat.dtype, torch.float32))
    folded[:rest] += flat[:rest]
    return folded[: len(flat)].cpu().clone()


def _folded_sparse(tensor: Tensor) -> Tensor:
    """The same sums, without the dense tensor, which may be as large as all the weights."""
    values = torch.view_as_real(tensor.values().resolve_conj()) if tensor.is_complex() else tensor.values()
    sides, width = tensor.shape[: tensor.sparse_dim()], math.prod(values.shape[1:])
    starts = sum(index * width * math.prod(sides[dim + 1 :]) for dim, index in enumerate(tensor.indices().cpu()))
    places, count = (starts[:, None] + torch.arange(width, device="cpu")).flatten(), math.prod(sides) * width  # type: ignore[index]
    rest, values = count % _SKETCH_WIDTH, values.flatten().cpu().to(torch.promote_types(values.dtype, torch.float32))
    folded = values.new_zeros(min(count, _SKETCH_WIDTH))
    return folded.index_add_(0, places.where(places < rest, (places - rest) % _SKETCH_WIDTH), values)


def errors_between(expected: Sketches, found: Sketches) -> dict[str, float]:
    # A leaf that only one side has was made by that side's own pass.
    names = [name for name in expected | found if not name.startswith(_OTHER) or name in expected.keys() & found.keys()]
    names = [name for name in names if name != _LOSS]
    zero = torch.zeros(())
    scales = rounding.gradient_scales({name: rounding.norm(expected.get(name, zero)) for name in names})
    if not names:
        scales[_LOSS] = abs(expected[_LOSS].item()) + 1e-2
    return {
        name: rounding.relative(rounding.norm(found.get(name, zero) - expected.get(name, zero)), scale)
        for name, scale in scales.items()
    }


def _refusal(errors: dict[str, float], rows: int, host_draws: bool) -> Unsplittable:
    name = max(errors, key=lambda name: errors[name])
    what = name if name == _LOSS else f"the gradient of {name!r}"
    seen = f"on {rows} rows, {what} differs by {errors[name]:.1e} (relative) between the whole and its micro-batches"
    if host_draws:
        return Unsplittable(
            f"{seen}. Either rows are mixed, or the draws from NumPy's or Python's generator differ for each row",
            "Draw them from torch, whose randomness the check can switch off, or in the data set.",
        )
    return Unsplittable(f"{seen}, so the model or its loss mixes rows, or a hook changes gradients")
