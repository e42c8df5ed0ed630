"""The Plan: how a Task runs."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from truefit.core.arguments import counted, flag, optional_whole_number, whole_number
from truefit.core.errors import ConfigError

_FORMAT = 1
OFFLOADABLE = ("weights", "gradients", "optimizer", "activations")


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """How a Task runs. It never changes the update beyond rounding, unless `precision` or `exact` says so.

    `Plan()` is plain PyTorch, bit for bit.

    Attributes:
        micro_batch: the most rows that go through the model at once. It need not divide the batch.
        micro_nodes: the most nodes in a micro-batch of a batch of graphs. A graph with more is a micro-batch by itself.
        micro_edges: the same for edges.
        recompute: activation checkpointing. True for every repeated block, or how many, from the first.
        layers_per_stage: blocks on each pipeline stage.
        replicas: processes that share the rows of a batch.
        shard: whether replicas share out weights and optimizer state too.
        precision: "bf16" or "fp16" for mixed precision; None computes in the model's own dtype.
        compile: whether whole training batches run through `torch.compile`. Micro-batches and validation run eagerly.
        exact: False splits a model that mixes rows anyway, with a warning.
        heap: on a CPU, "pooled" keeps freed memory for reuse, which is fastest, and "lean" hands it straight back,
            which has the lowest peak. None leaves the allocator as it is.
        heap_limit: on a CPU, the resident bytes near which freed memory is handed back to the system.
        check_rows: the most rows that the Engine's check of a split may run at once. By default it takes 3 to 5.
            With 1 the split is unchecked, which is warned about.
        trim: whether micro-batches take rows of like length, without their padding. Short rows then come more at once.
        channels_last: whether 2-D convolutions, and what follows them, work with the channels last in memory.
        fused: whether torch's SGD, Adam or AdamW steps in one kernel.
        im2col: on a CPU, whether convolutions run as plain matrix products, which is faster for very small ones.
        onednn: on a CPU, whether large float32 matrix products with the weights run through oneDNN, and not BLAS.
        chunked_loss: whether the output layer and its cross-entropy run in chunks, on labelled positions alone.
        prefetch: on CUDA, whether training batches are pinned, and uploaded on a stream of their own. To load
            batches ahead, give the Task a DataLoader with workers.
        offload: which of "weights", "gradients", "optimizer" and "activations" wait on disk until they are needed.
            Below a GPU they wait in the host's memory, as far as that goes.
    """

    micro_batch: int | None = None
    micro_nodes: int | None = None
    micro_edges: int | None = None
    recompute: bool | int = False
    layers_per_stage: tuple[int, ...] | None = None
    replicas: int = 1
    shard: bool = False
    precision: str | None = None
    compile: bool = field(default=False, metadata={"words": "compiled"})
    exact: bool = True
    heap: str | None = None
    heap_limit: int | None = None
    check_rows: int | None = None
    trim: bool = field(default=False, metadata={"words": "padding trimmed"})
    channels_last: bool = field(default=False, metadata={"words": "channels last"})
    fused: bool = field(default=False, metadata={"words": "fused optimizer"})
    im2col: bool = field(default=False, metadata={"words": "convolutions as matrix products"})
    onednn: bool = field(default=False, metadata={"words": "products through oneDNN"})
    chunked_loss: bool = field(default=False, metadata={"words": "loss in chunks"})
    prefetch: bool = field(default=False, metadata={"words": "uploads overlapped on a GPU"})
    offload: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            "micro_batch": optional_whole_number("micro_batch", self.micro_batch),
            "micro_nodes": optional_whole_number("micro_nodes", self.micro_nodes),
            "micro_edges": optional_whole_number("micro_edges", self.micro_edges),
            "heap_limit": optional_whole_number("heap_limit", self.heap_limit),
            "check_rows": optional_whole_number("check_rows", self.check_rows),
            "replicas": whole_number("replicas", self.replicas),
            "offload": _kinds(self.offload),
        }
        if not isinstance(self.recompute, bool):
            checked["recompute"] = whole_number("recompute, unless it is True or False,", self.recompute, least=0)
        if (stages := self.layers_per_stage) is not None:
            if not isinstance(stages, list | tuple) or not stages:
                raise ConfigError(f"layers_per_stage must list the blocks on each stage, like (3, 3), not {stages!r}.")
            checked["layers_per_stage"] = tuple(whole_number("Each of layers_per_stage", n) for n in stages)
        if self.precision not in (None, "bf16", "fp16"):
            raise ConfigError(f'precision must be "bf16", "fp16" or None, not {self.precision!r}.')
        if self.heap not in (None, "pooled", "lean"):
            raise ConfigError(f'heap must be "pooled", "lean" or None, not {self.heap!r}.')
        for name in (f.name for f in fields(self) if f.type is bool):
            flag(name, getattr(self, name))
        if self.trim and self.micro_batch is None:
            raise ConfigError("trim=True needs micro_batch, which says how large a micro-batch may be.")
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        given = (f"{f.name}={value!r}" for f in fields(self) if (value := getattr(self, f.name)) != f.default)
        return f"Plan({', '.join(given)})"

    def __eq__(self, other: object) -> bool:
        # To Python True == 1, but recomputing every block is not recomputing one.
        return isinstance(other, Plan) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    @property
    def processes(self) -> int:
        """Its stages times its replicas."""
        return len(self.layers_per_stage or (0,)) * self.replicas

    @property
    def is_spread(self) -> bool:
        """Whether a process holds only a part of the model."""
        return self.processes > self.replicas or (self.shard and self.replicas > 1)

    @property
    def limits_graphs(self) -> bool:
        return self.micro_nodes is not None or self.micro_edges is not None

    def to_json(self) -> str:
        return json.dumps({"format": _FORMAT, **asdict(self)})

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """The Plan that `to_json` wrote. Fields that are left out take their defaults."""
        try:
            values = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text, object_pairs_hook=_once)
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ConfigError(f'The plan is not valid JSON ({error}). Write it like {{"micro_batch": 8}}.') from None
        if not isinstance(values, dict):
            raise ConfigError('A plan is one JSON object, like {"micro_batch": 8}.')
        if (found := whole_number("A plan's format", values.pop("format", _FORMAT))) != _FORMAT:
            raise ConfigError(f"The plan has format {found!r}, and this truefit reads {_FORMAT}. Upgrade truefit.")
        known = [f.name for f in fields(cls)]
        if unknown := [name for name in values if name not in known]:
            raise ConfigError(f"A plan has no field {unknown[0]!r}. Its fields are {', '.join(known)}.")
        return cls(**values)


def as_plan(plan: Any) -> Plan:
    if not isinstance(plan, Plan):
        raise ConfigError(f"plan must be a truefit.Plan, such as Plan(micro_batch=8), not {type(plan).__name__}.")
    return plan


def describe(plan: Plan) -> str:
    """The plan in words."""
    parts = []
    if plan.processes > plan.replicas:
        parts.append(f"stages of {' + '.join(map(str, plan.layers_per_stage or ()))} blocks")
    if plan.replicas > 1:
        parts.append(f"{plan.replicas} {'sharded ' * plan.shard}replicas")
    whole = "whole batches" if plan.replicas == 1 else "one micro-batch on each"
    parts.append(whole if plan.micro_batch is None else f"micro-batches of {counted(plan.micro_batch, 'row')}")
    if plan.limits_graphs:
        limits = {"graph": plan.micro_batch, "node": plan.micro_nodes, "edge": plan.micro_edges}
        parts[-1] = "micro-batches of at most " + " or ".join(
            counted(most, noun) for noun, most in limits.items() if most
        )
    if plan.recompute:
        blocks = "every block" if plan.recompute is True else counted(plan.recompute, "block")
        parts.append(f"activation checkpointing of {blocks}")
    if plan.precision:
        parts.append(plan.precision)
    parts += [f.metadata["words"] for f in fields(plan) if f.metadata and getattr(plan, f.name)]
    if plan.offload:
        *others, last = (kind.replace("optimizer", "optimizer state") for kind in plan.offload)
        parts.append(f"{', '.join(others)}{' and ' * bool(others)}{last} offloaded")
    if plan.heap:
        parts.append(f"{plan.heap} heap")
    return ", ".join(parts)


def _kinds(offload: Any) -> tuple[str, ...]:
    """In one order, so that equal plans are equal."""
    given = [offload] if isinstance(offload, str) else offload
    if not isinstance(given, list | tuple | set | frozenset) or not all(kind in OFFLOADABLE for kind in given):
        raise ConfigError(f"offload must list some of {', '.join(map(repr, OFFLOADABLE))}, not {offload!r}.")
    return tuple(kind for kind in OFFLOADABLE if kind in given)


def _once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ConfigError(f"The plan gives {name!r} {count} times. Keep one.")
    return dict(pairs)
