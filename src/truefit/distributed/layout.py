"""Which rank runs which block, and which holds which parameter."""

from collections import defaultdict
from collections.abc import Sequence

from torch import nn

from truefit.core.errors import PlanError
from truefit.core.plan import Plan
from truefit.core.structure import find_blocks
from truefit.distributed.route import Call, Origin, Route
from truefit.distributed.world import Ranks

_WAY_OUT = "Cut the stages elsewhere, or use replicas with shard=True."


def stages_of_blocks(blocks: Sequence[str], plan: Plan) -> dict[str, int]:
    counts = plan.layers_per_stage or (len(blocks),)
    if sum(counts) != len(blocks):
        span = f"{blocks[0]!r} to {blocks[-1]!r}" if len(blocks) > 1 else "the model itself, since nothing repeats"
        raise PlanError(
            f"layers_per_stage={counts} adds up to {sum(counts)}, and the model has {len(blocks)} blocks: {span}. "
            f"Give counts that add up to {len(blocks)}."
        )
    return dict(zip(blocks, (stage for stage, count in enumerate(counts) for _ in range(count)), strict=True))


def in_running_order(blocks: Sequence[str], routes: Sequence[Route]) -> list[str]:
    """A block that the routes do not call stays behind the one that comes before it in the model."""
    called = dict.fromkeys(segment.call.block for route in routes for segment in route.segments if segment.call)
    positions = {name: position for position, name in enumerate(called)}
    latest = -1
    for name in blocks:
        latest = positions.setdefault(name, latest)
    return sorted(blocks, key=lambda name: (positions[name], name not in called))


class Layout:
    """Rank `replica * stages + stage` runs that stage of that replica. `routes` are needed for stages or shards.

    Attributes:
        stage_of: the stage of each block.
        crossing: for each stage, the calls whose outputs it sends on.
        exits: the call after which a stage is done, where that is known.
        needed_on: the stages that hold each parameter.
        fetched_with: under `shard`, the block that a parameter is fetched for. The others stay for a whole batch.
        owner: under `shard`, the replica that keeps and updates a parameter.
    """

    def __init__(self, model: nn.Module, plan: Plan, routes: Sequence[Route]) -> None:
        self.stages, self.replicas = len(plan.layers_per_stage or (0,)), plan.replicas
        self.blocks = find_blocks(model)
        self.stage_of = stages_of_blocks(in_running_order(list(self.blocks), routes), plan)
        self.crossing: list[set[Call]] = [set() for _ in range(self.stages)]
        self.exits: dict[int, Call | None] = {}
        self.needed_on: dict[str, set[int]] = defaultdict(set)
        self._buffer_stages: dict[str, int] = {}
        for route in routes if self.stages > 1 else ():
            self._follow(route)
        parameters = dict(model.named_parameters())
        names = {parameter: name for name, parameter in parameters.items()}
        members: dict[str, list[str]] = defaultdict(list)
        for block, module in self.blocks.items():
            for parameter in module.parameters():
                members[names[parameter]].append(block)
                self.needed_on[names[parameter]].add(self.stage_of[block])
        for name, parameter in parameters.items():
            # Nothing is known of one that the routes never read. And an integer has no NaN to stand in for it.
            if not self.needed_on[name] or not is_divisible(parameter):
                self.needed_on[name] = set(range(self.stages))
        outside = {name for route in routes for name in route.read_outside}
        self.fetched_with = {name: own[0] for name, own in members.items() if len(own) == 1 and name not in outside}
        self.owner = self._owners(parameters) if plan.shard and self.replicas > 1 else {}

    def holders(self, name: str) -> Ranks:
        replicas = [self.owner[name]] if name in self.owner else range(self.replicas)
        return tuple(replica * self.stages + stage for replica in replicas for stage in sorted(self.needed_on[name]))

    def peers(self, stage: int) -> Ranks:
        """The ranks that run this stage."""
        return tuple(range(stage, self.stages * self.replicas, self.stages))

    def pipeline(self, replica: int) -> Ranks:
        return tuple(range(replica * self.stages, (replica + 1) * self.stages))

    def stage_with(self, path: str) -> int:
        """The stage whose copy of a buffer or a module's state is the true one."""
        inside = (stage for block, stage in self.stage_of.items() if f"{path}.".startswith(f"{block}."))
        return self._buffer_stages.get(path, next(inside, 0))

    def _follow(self, route: Route) -> None:
        if route.late_state is not None:
            raise _stale(f"the attribute {route.late_state!r}")
        stage, previous = 0, ""
        steering: set[Origin] = set()
        ends: dict[int, Call] = {}
        for segment in route.segments:
            if segment.call is not None and self.stage_of[segment.call.block] < stage:
                raise PlanError(
                    f"The model cannot be cut into these stages: {segment.call.block!r} runs again after {previous!r}, "
                    f"which is on a later stage. {_WAY_OUT}"
                )
            stage = self.stages - 1 if segment.call is None else self.stage_of[segment.call.block]
            steering |= segment.read_in_python
            for origin in segment.reads | steering:
                self._need(origin, stage, "the loss" if segment.call is None else repr(segment.call.block))
            for name in segment.buffers:
                self._buffer_stages.setdefault(name, stage)
            for name in segment.writes:
                if self._buffer_stages.setdefault(name, stage) < stage:
                    raise _stale(f"the buffer {name!r}")
            if segment.call is not None:
                previous, ends[stage] = segment.call.block, segment.call
        for stage, call in ends.items():
            self.exits[stage] = call if self.exits.get(stage, call) == call else None

    def _need(self, origin: Origin, stage: int, reader: str) -> None:
        if isinstance(origin.of, str):
            self.needed_on[origin.of].add(stage)
            return
        source = self.stage_of[origin.of.block]
        if origin.kind == "inside" and source < stage:
            raise PlanError(
                f"The model cannot be cut into these stages: {reader} reads a tensor that {origin.of.block!r} makes "
                f"or changes on an earlier stage, and does not return, such as a router's logits or a shared cache. "
                f"{_WAY_OUT}"
            )
        for between in range(source, stage):
            self.crossing[between].add(origin.of)

    def _owners(self, parameters: dict[str, nn.Parameter]) -> dict[str, int]:
        """Whole tensors, so that any optimizer sees what it would in one process. The heaviest are placed first."""
        weights = {name: p.nbytes * (4 if p.requires_grad else 1) for name, p in parameters.items() if is_divisible(p)}
        loads = [[0] * self.stages for _ in range(self.replicas)]
        owners = {}
        for name in sorted(weights, key=lambda name: -weights[name]):
            stages = self.needed_on[name]
            owners[name] = min(range(self.replicas), key=lambda replica: max(loads[replica][s] for s in stages))
            for stage in stages:
                loads[owners[name]][stage] += weights[name]
        return owners


def _stale(what: str) -> PlanError:
    return PlanError(
        f"The model cannot be cut into these stages: {what} changes on a later stage, and an earlier one would go on "
        f"reading its old value. Change it before the first block. {_WAY_OUT}"
    )


def is_divisible(parameter: nn.Parameter) -> bool:
    """Whether a rank can do without it."""
    return (parameter.is_floating_point() or parameter.is_complex()) and parameter.numel() > 0
