"""`allocation`: which module goes on which stage."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from torch import nn

from truefit.core.arguments import counted, format_bytes
from truefit.core.errors import ConfigError
from truefit.core.plan import Plan, as_plan
from truefit.core.structure import find_blocks
from truefit.distributed.layout import Layout, stages_of_blocks


@dataclass(frozen=True)
class Row:
    """`memory` is the bytes of the module's parameters."""

    module: str
    stage: int
    memory: int


@dataclass(frozen=True, repr=False)
class Allocation:
    """Its rows are in the model's order. As text it is a table, with each stage's total."""

    rows: tuple[Row, ...]
    totals: tuple[int, ...]
    plan: Plan

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __str__(self) -> str:
        width = max(len("all of stage 0"), *(len(row.module) for row in self.rows))
        lines = [f"{'module':{width}}  stage  parameters"]
        lines += [f"{row.module:{width}}  {row.stage:5}  {format_bytes(row.memory):>10}" for row in self.rows]
        lines += [
            f"{f'all of stage {n}':{width + 7}}  {format_bytes(total):>10}" for n, total in enumerate(self.totals)
        ]
        if self.plan.replicas > 1:
            verb = "share out each stage" if self.plan.shard else "each hold all of this"
            lines.append(f"{counted(self.plan.replicas, 'replica')} {verb}.")
        return "\n".join(lines)

    __repr__ = __str__

    def to_list(self) -> list[dict[str, Any]]:
        return [asdict(row) for row in self.rows]


def allocation(model: nn.Module, plan: Plan) -> Allocation:
    """The stage of each block and of each module around the blocks, with the memory of its parameters.

    It runs nothing, and so takes the order in which the model defines its modules for the order in which they run.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"allocation takes the model, a torch.nn.Module, not a {type(model).__name__}.")
    return allocation_of(model, as_plan(plan), None)


def allocation_of(model: nn.Module, plan: Plan, layout: Layout | None) -> Allocation:
    """With a Layout, the stages are those that a pass through the model has shown."""
    blocks = find_blocks(model)
    stage_of = layout.stage_of if layout else stages_of_blocks(list(blocks), plan)
    stages, names = max(stage_of.values()) + 1, {parameter: name for name, parameter in model.named_parameters()}
    held: list[set[nn.Parameter]] = [set() for _ in range(stages)]
    rows, stage = [], stages - 1
    for name, parameters in reversed(list(_parts(model, "", blocks))):
        stage = stage_of.get(name, stage)  # what comes before a block goes with it
        own = stage
        if layout and name not in blocks:
            own = min(layout.needed_on[names[parameters[0]]], key=lambda other: abs(other - stage))
        rows.append(Row(name or "the model", own, sum(parameter.nbytes for parameter in parameters)))
        for parameter in parameters:
            for each in layout.needed_on[names[parameter]] if layout else (own,):
                held[each].add(parameter)
    return Allocation(tuple(reversed(rows)), tuple(sum(p.nbytes for p in own) for own in held), plan)


def _parts(module: nn.Module, path: str, blocks: dict[str, nn.Module]) -> Iterator[tuple[str, list[nn.Parameter]]]:
    """The blocks, and the largest modules that hold none."""
    prefix = f"{path}." if path else ""
    if path in blocks or not any(name.startswith(prefix) for name in blocks):
        if (parameters := list(module.parameters())) or path in blocks:
            yield path, parameters
        return
    for name, parameter in module.named_parameters(recurse=False):
        yield prefix + name, [parameter]
    for name, child in module.named_children():
        yield from _parts(child, prefix + name, blocks)
