"""What `attach` returns, and what is the same under every library."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from typing import Any

from torch import nn
from torch.optim import Optimizer

from truefit.attaching.engine import HostedEngine, NotAccumulated, Shared
from truefit.attaching.libraries import derives_from, refuse, require_versions
from truefit.attaching.peers import Peers, has_peers
from truefit.attaching.step import Forward
from truefit.checkpoint.pretrained import save_offloaded
from truefit.core.arguments import folder_path, parse_memory
from truefit.core.errors import ConfigError
from truefit.core.outside import package_of
from truefit.core.placement import device_of
from truefit.core.plan import Plan, as_plan
from truefit.core.randomness import CPU
from truefit.core.torch_private import MODULE_INTERNALS

_NOT_THE_STEPS = MODULE_INTERNALS | {"forward", "_trainer"}
_KEEP_ONLY_CACHES = ("torch", "transformers", "peft", "truefit")
_THE_LIBRARYS = {
    "precision": "Set the precision on the trainer.",
    "replicas": "Launch the trainer's own DDP.",
    "shard": "Use truefit.Trainer for that.",
    "layers_per_stage": "Use truefit.Trainer for that.",
    "fused": "Give the trainer a fused optimizer.",
    "prefetch": "Set up the trainer's loader for that.",
    "exact": "It learns only what the trainer would.",
}


@dataclass
class Job:
    """One call of a trainer's forward pass.

    Attributes:
        kind: None for training. Evaluations of one kind share a plan.
        models: the model, and any other that the trainer calls, such as a reference model.
        steps: about how many batches are to come, which bounds the time for planning.
        holders: the trainer's objects whose attributes it may change, each with the names of those to leave alone.
        functions: the user's own, where no holder leads to them.
        contexts: they hold while the Engine runs, and no longer when the deferred calls are made.
        scale: what the library will multiply the loss by, for accumulation and fp16. Hooks inside must see that.
        keeps_gradients: whether the library may still hold earlier ones.
        is_on_all_ranks: whether every rank is sure to have such a batch.
    """

    forward: Forward
    batch: Any
    kind: Hashable
    models: dict[str, nn.Module]
    steps: int = 1
    optimizer: Optimizer | None = None
    holders: Sequence[tuple[Any, Collection[str]]] = ()
    functions: Sequence[Any] = ()
    contexts: list[AbstractContextManager[Any]] = field(default_factory=list)
    scale: float = 1.0
    keeps_gradients: bool = False
    is_on_all_ranks: bool = True


@dataclass
class _Override:
    """Stands for a method of one object. Unlike a closure it can be pickled, as spawned processes need."""

    owner: Any
    name: str
    wrapper: Callable[..., Any]
    own: Callable[..., Any] | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = self.own or getattr(type(self.owner), self.name).__get__(self.owner)
        return self.wrapper(method, *args, **kwargs)


class Attachment:
    """An Engine's place in a trainer."""

    def __init__(
        self, trainer: Any, memory: float | str | None, plan: Plan | None, offload_dir: str | PathLike[str] | None
    ) -> None:
        self._trainer, self._memory, self._given = trainer, parse_memory(memory), plan and as_plan(plan)
        for name, way_out in _THE_LIBRARYS.items():
            if plan is not None and (value := getattr(as_plan(plan), name)) != getattr(Plan(), name):
                refuse(f"a plan with {name}={value!r}", way_out)
        if plan is not None and (kinds := sorted({"gradients", "optimizer"}.intersection(plan.offload))):
            refuse(f"offloading the {kinds[0]}", 'The trainer steps by itself. Offload "weights" or "activations".')
        require_versions(trainer)
        self._shared = Shared(None if offload_dir is None else folder_path("offload_dir", offload_dir))
        self._engines: dict[Hashable, tuple[list[Any], HostedEngine]] = {}
        self._changes: list[tuple[Any, str, Any, dict[str, Any]]] = []

    @property
    def plan(self) -> Plan | None:
        """That of training. If none was given, there is none before the first batch."""
        return self._engines[None][1].plan if None in self._engines else self._given

    @property
    def way(self) -> str:
        """How training batches are split, such as "gradient accumulation", and why no faster way is taken."""
        return self._engines[None][1].way if None in self._engines else ""

    def detach(self) -> None:
        """Leaves the trainer as it was before `attach`."""
        while self._changes:
            owner, name, value, before = self._changes.pop()
            if vars(owner).get(name) is value:  # or else it has been set again since
                del vars(owner)[name]
                vars(owner).update(before)
        self._given = self.plan
        self._release()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engines": {}, "_shared": Shared(self._shared.folder)}

    def _set(self, owner: Any, name: str, value: Any) -> None:
        """Until `detach`."""
        self._changes.append((owner, name, value, {name: vars(owner)[name]} if name in vars(owner) else {}))
        vars(owner)[name] = value

    def _override(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the method as it was, and then that one's arguments."""
        if isinstance(own := vars(owner).get(name), _Override):
            raise ConfigError("This trainer is attached already. Call detach() on what attach returned first.")
        self._set(owner, name, _Override(owner, name, wrapper, own))

    def _run(self, job: Job) -> Any:
        """Stands for `job.forward(job.batch)`."""
        modules = [module for model in job.models.values() for module in model.modules()]
        engine = self._engine_for(job, modules)
        with ExitStack() as stack:
            if has_peers():
                peers = Peers(engine.hosted, device_of(modules[0]) or CPU)
                stack.enter_context(peers.kept_in_step(meets=job.is_on_all_ranks))
            for context in job.contexts:
                stack.enter_context(context)
            try:
                result = engine.run(job.forward, job.batch, job.scale)
            except NotAccumulated:
                engine = self._engine_for(job, modules, once=True)
                result = engine.run(job.forward, job.batch, job.scale)
        if engine.plan is not None and "weights" in engine.plan.offload:
            for module in modules:
                if derives_from(module, "PreTrainedModel", "transformers") and "save_pretrained" not in vars(module):
                    self._set(module, "save_pretrained", partial(save_offloaded, module))
        while engine.calls:
            engine.calls.pop(0)()
        return result

    def _engine_for(self, job: Job, modules: list[nn.Module], *, once: bool = False) -> HostedEngine:
        """A trainer may be given another model, and makes a new optimizer for it."""
        parts, kind = [*job.models.values(), job.optimizer], "once" if once else job.kind
        known, engine = self._engines.get(kind, ([], None))
        if engine is None or list(map(id, known)) != list(map(id, parts)):
            if has_peers() and any(isinstance(module, nn.SyncBatchNorm) for module in modules):
                refuse("SyncBatchNorm", "Use truefit.Trainer, whose replicas share their statistics.")
            if any(pair[0][0] is not parts[0] for pair in self._engines.values()):
                self._release()
            engine = HostedEngine(
                nn.ModuleDict(job.models) if len(job.models) > 1 else modules[0],
                job.optimizer,
                self._memory,
                _for_split_calls(self._given, job) if self._given and kind is not None else self._given,
                self._shared,
                evaluates=job.kind is not None,
                steps=1 if once else max(job.steps, 1),
                keeps_gradients=job.keeps_gradients,
            )
            self._engines[kind] = parts, engine
        step, own = engine.hosted, [module for module in modules if package_of(type(module)) not in _KEEP_ONLY_CACHES]
        step.holders = [*job.holders, *((module, _NOT_THE_STEPS) for module in own), (step.effects, ())]
        step.functions, step.runs_once = job.functions, kind is not None
        return engine

    def _release(self) -> None:
        """Of the model that it has run so far."""
        self._shared.take_back()
        self._engines, self._shared = {}, Shared(self._shared.folder)


def settings_of(optimizers: Iterable[Any], schedulers: Iterable[Any]) -> list[tuple[Any, Collection[str]]]:
    """As holders, for a step that sets its own rate."""
    groups = [(group, ("params", "param_names")) for each in optimizers for group in each.param_groups]
    return [*groups, *((scheduler, ("optimizer",)) for scheduler in schedulers if hasattr(scheduler, "__dict__"))]


def _for_split_calls(plan: Plan, job: Job) -> Plan:
    """They neither trim, nor count nodes, nor go without their checks."""
    plan = replace(plan, trim=False, micro_nodes=None, micro_edges=None, compile=False)
    plan = replace(plan, check_rows=None) if plan.check_rows == 1 else plan
    return plan if job.kind is None else replace(plan, recompute=False)
