"""What offloading each kind saves in memory, and what it costs in memory, disk and time."""

from collections.abc import Iterable
from itertools import combinations

from torch import Tensor

from truefit.core.absent import Offloaded
from truefit.core.optimizers import parameters_of
from truefit.core.plan import Plan
from truefit.engine.offloading import all_weights
from truefit.engine.runner import Runner
from truefit.memory.optimizer import OptimizerMemory
from truefit.offload.moving import can_move_out, is_worth_offloading
from truefit.offload.optimizer import needs_all_at_once
from truefit.offload.storage import CACHED, TILE, WHOLE

Kinds = tuple[str, ...]

_WORTH_SAVING = 16_000_000
_STAGING = 4_000_000
_TEMPORARIES = 2  # of an optimizer's step, in units of a parameter
_WRITES_FOR_A_LARGE_STEP = 6  # more, since each operator on a tensor too large to hold goes to the tier
_BYTES_A_SECOND = 2e9


class Offloadable:
    """Attributes:
    sizes: the bytes that can leave memory, by kind. Those of activations depend on the plan, and are in its trace.
    """

    def __init__(self, runner: Runner, optimizer: OptimizerMemory) -> None:
        self._runner, self._optimizer = runner, optimizer
        self._weights = [w for w in runner.offloading.weights() if isinstance(w, Offloaded) or can_move_out(w)]
        trained = [p for p in runner.gradients.parameters.values() if p.requires_grad]
        self._trained = [parameter for parameter in trained if is_worth_offloading(parameter)]
        self._share = _bytes(self._trained) / (_bytes(trained) or 1)
        self.sizes = {
            "weights": _bytes(self._weights),
            "gradients": _bytes(self._trained),
            "optimizer": 0 if needs_all_at_once(runner.optimizer) else round(self._share * optimizer.state),
        }

    def offloaded_weights(self) -> int:
        """The bytes that are not in memory now."""
        return _bytes(weight for weight in all_weights(self._runner.task) if isinstance(weight, Offloaded))

    def kept(self, kind: str, kinds: Kinds) -> float:
        """The share of the gradients, or of the optimizer's state, that stays in memory."""
        return 1 - self._share if kind in kinds else 1

    def choices(self) -> list[Kinds]:
        """Each set of the kinds that are worth it, from the least traffic on. Activations are not among them."""
        is_stepped = parameters_of(self._runner.optimizer) and not self._runner.offloading.only_frozen
        worth = [kind for kind in (self.sizes if is_stepped else ["weights"]) if self.saving((kind,)) > _WORTH_SAVING]
        sets = [kinds for count in range(len(worth) + 1) for kinds in combinations(worth, count)]
        return sorted(sets, key=lambda kinds: self._traffic(Plan(offload=kinds), micro_batches=2, activations=0))

    def saving(self, kinds: Kinds) -> int:
        return sum(self.sizes.get(kind, 0) for kind in kinds) - self.in_a_pass(kinds)

    def in_a_pass(self, kinds: Kinds) -> int:
        """What operators read into, which no probe sees."""
        size = 0
        if "weights" in kinds:
            size += _piece(self._weights) + self._runner.offloading.tier.most_read + _STAGING
        if "gradients" in kinds:
            size += _piece(self._trained)
        return size

    def in_a_step(self, kinds: Kinds) -> int:
        """The optimizer's temporaries, with what it has in memory of all that is offloaded."""
        usual = self._optimizer.temporary
        if not self._trained or not {"gradients", "optimizer", *["weights"] * self._trains_offloaded()} & set(kinds):
            return usual
        largest = max(parameter.nbytes for parameter in self._trained)
        piece = _piece(self._trained, tiles=1) if self._optimizer.works_in_tiles else largest
        if "optimizer" in kinds and self._optimizer.state:
            return (CACHED + _TEMPORARIES) * piece
        return usual + CACHED * piece

    def seconds(self, plan: Plan, micro_batches: float, activations: float) -> float:
        return self._traffic(plan, micro_batches, activations) / _BYTES_A_SECOND

    def on_the_tier(self, kinds: Kinds, activations: float) -> int:
        """The most bytes that wait there at once. `activations` are those of one micro-batch."""
        size = activations + sum(self.sizes[kind] for kind in ("gradients", "optimizer") if kind in kinds)
        if "weights" in kinds:
            size += _bytes(w for w in self._weights if w.requires_grad or not self._runner.offloading.has_a_source(w))
        large = max((p.nbytes for p in self._trained if p.numel() > WHOLE), default=0)
        return round(size + (_TEMPORARIES + 1) * large * (kinds != ("activations",)))

    def written(self, plan: Plan, micro_batches: float, activations: float) -> int:
        """In an update."""
        kinds, clips = plan.offload, self._runner.task.clip_norm is not None
        size = micro_batches * activations + self.sizes["optimizer"] * ("optimizer" in kinds)
        size += (micro_batches + clips) * self.sizes["gradients"] * ("gradients" in kinds)
        size += _bytes(weight for weight in self._weights if weight.requires_grad) * ("weights" in kinds)
        large = _bytes(parameter for parameter in self._trained if parameter.numel() > WHOLE)
        return round(size + _WRITES_FOR_A_LARGE_STEP * large * ("optimizer" in kinds))

    def _trains_offloaded(self) -> bool:
        return any(weight.requires_grad for weight in self._weights)

    def _traffic(self, plan: Plan, micro_batches: float, activations: float) -> float:
        passes = micro_batches * (2 + bool(plan.recompute))
        read = passes * self.sizes["weights"] * ("weights" in plan.offload)
        return read + 2 * self.written(plan, micro_batches, activations)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _piece(tensors: list[Tensor], tiles: int = 3) -> int:
    """The most of them that is in memory at once. Work on one tile has others beside it, such as its result."""
    return max((t.itemsize * (t.numel() if t.numel() <= WHOLE else tiles * TILE) for t in tensors), default=0)
