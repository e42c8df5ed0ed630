"""Activation checkpointing: blocks are recomputed in the backward pass, from the state that their first run saw."""

import copy
import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from truefit.core import randomness, rounding, tf32, torch_private, tree
from truefit.core.absent import Offloaded, is_absent, is_dense, view_of
from truefit.core.errors import PlanError
from truefit.core.state import Attributes, Buffers, Snapshot, reached_by
from truefit.core.structure import find_blocks, forward_replaced
from truefit.distributed.mesh import Retry
from truefit.engine.device_asserts import checked_on_host
from truefit.engine.microbatch.leftovers import spoiled
from truefit.integrations.pyg import structure as pyg
from truefit.offload.activations import Activations, Saved

_OBJECT_DEPTH = 3
_NEGLIGIBLE = 2**14  # elements, whose copy no budget notices


class InputChanged(Retry):
    """A block's input or state was changed before it could be recomputed. The update is made again with copies."""


class ActivationCheckpointing:
    """Recomputes the first blocks of a model while it is `applied`. Outside that, the model has no trace of it."""

    def __init__(self, model: nn.Module, device: torch.device, *, keeps_state: bool = True) -> None:
        """Unless it `keeps_state`, a block that depends on Python state is refused."""
        self._model, self._device = model, device
        self._blocks: dict[str, nn.Module] = {}
        self.copy_inputs = False
        self.activations: Activations | None = None  # where the blocks' inputs wait, if they are offloaded
        self._stateful: set[nn.Module] | None = set() if keeps_state else None

    def choose(self, recompute: bool | int, *, whole: bool = False) -> None:
        """With `whole`, the model is one block whatever it is made of."""
        blocks = {"": self._model} if whole else find_blocks(self._model) if recompute else {}
        if recompute is not True and recompute > len(blocks):
            raise PlanError(f"recompute={recompute} asks for more blocks than the model's {len(blocks)}. Use True.")
        self._blocks = dict(list(blocks.items())[: None if recompute is True else recompute])

    def applied(self, *, audit: bool) -> AbstractContextManager[None]:
        """With `audit`, each block is recomputed to its end, and must give the output that it gave before."""
        return self._applied(audit) if self._blocks else nullcontext()

    @contextmanager
    def _applied(self, audit: bool) -> Iterator[None]:
        shared = _Shared(audit, self._stateful, self.activations)
        with ExitStack() as stack:
            for name, block in self._blocks.items():
                forward = self._wrap(f"The block {name!r}" if name else "The model", block, block.forward, shared)
                stack.enter_context(forward_replaced(block, forward))
            try:
                yield
            except InputChanged:
                self.copy_inputs = True
                raise

    def _wrap(self, name: str, block: nn.Module, forward: Callable[..., Any], shared: "_Shared") -> Callable[..., Any]:
        @functools.wraps(forward)
        def recomputed(*args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled() or not torch_private.can_replay():
                return forward(*args, **kwargs)
            if shared.activations is not None:
                shared.activations.send_away()
            with torch_private.function_modes_off():
                call = _Call(name, block, forward, (args, kwargs), self._device, shared, self.copy_inputs)
                # It tells torch whose autocast state to restore. The real arguments are kept by the call.
                marker = torch.empty(0, device=self._device)
            # The reentrant kind would give no gradient to a block whose inputs are frozen.
            output = checkpoint(
                call, marker, use_reentrant=False, preserve_rng_state=False, early_stop=not shared.audit
            )
            if call.failure:
                raise call.failure.pop()
            return output

        return recomputed


@dataclass
class _Shared:
    """What the calls of all blocks have in common.

    Attributes:
        stateful: the blocks that have been seen to change Python state, all of which is put back for their replay.
        carried: the activations inside objects, such as a cache of keys and values, each with its _Input. Every
            block is handed those of all blocks before it, so their calls share one record of each.
        replaying: the blocks that are being recomputed just now.
    """

    audit: bool
    stateful: set[nn.Module] | None
    activations: Activations | None
    carried: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    replaying: list[str] = field(default_factory=list)


class _Input:
    """A tensor that a block was given, and what tells whether it has been changed since.

    Attributes:
        unread: whether a block has run on it since its values were last compared.
    """

    def __init__(self, tensor: Tensor, *, carried: bool, audit: bool) -> None:
        self.tensor, self.unread = tensor, True
        self._stamp_of = _stamp if carried else torch_private.version
        self._stamp = self._stamp_of(tensor)
        self._values = _summary([tensor]) if audit and not is_absent(tensor) else None

    def stands_for(self, tensor: Tensor) -> bool:
        return self._stamp_of(tensor) == self._stamp

    def has_its_values(self) -> bool:
        self.unread = False
        return self._values is None or is_absent(self.tensor) or _summary([self.tensor]) == self._values


class _Call:
    """One call of a block: run for real the first time, and from a record of that moment afterwards."""

    def __init__(
        self,
        name: str,
        block: nn.Module,
        forward: Callable[..., Any],
        arguments: Any,
        device: torch.device,
        shared: _Shared,
        copy_inputs: bool,
    ) -> None:
        self._name, self._forward, self._audit, self._copy_inputs = name, forward, shared.audit, copy_inputs
        self._shared = shared
        self._modules = list(block.modules())
        self._buffers = Buffers(self._modules)
        self._attributes = Attributes(self._modules)
        self._random = randomness.RandomState.capture(device)
        self._start = _state_of(self._modules, device) if block in (shared.stateful or ()) else None
        self._outside = reached_by(self._modules) if shared.audit and self._start is None else None
        self._trained = {weight: weight.requires_grad for weight in block.parameters() if weight.is_leaf}
        self._own: list[_Input] = []
        self._borrowed: dict[int, _Input] = {}  # from earlier calls, by the id of the tensor
        self._offloaded: list[Saved] = []
        self._recomputing = False
        self.failure: list[BaseException] = []
        self._first = arguments
        self._kept = _replica(arguments, self._keep, {})
        self._fingerprint: list[float] | None = None
        self._counters: list[tuple[nn.Module, str, Any]] = []

    def __call__(self, marker: Tensor) -> Any:
        if self._first is None:
            return self._again()
        (args, kwargs), self._first = self._first, None
        try:
            return self._run_first(args, kwargs)
        except BaseException as error:
            # torch 2.11 would leave the checkpoint's hooks on, and later passes would save their tensors through them.
            self.failure.append(error)
            return None

    def _run_first(self, args: Any, kwargs: Any) -> Any:
        output = self._forward(*args, **kwargs)
        if self._audit:
            with torch_private.function_modes_off():
                self._fingerprint = _fingerprint(output)
        if self._outside is not None:
            self._counters = [change for change in self._attributes.changed() if type(change[2]) in (int, float)]
            with torch_private.function_modes_off():
                if any(not (change.is_log or change.is_cache) for change in self._outside.changes()):
                    self._keep_state()
        return output

    def _again(self) -> Any:
        for saved in self._offloaded:
            saved.bring_back()
        if self._fingerprint is None:  # no audit, or the block takes a gradient inside its first run
            return self._replay()
        held = ((*module.parameters(recurse=False), *vars(module).values()) for module in self._modules)
        state = [value for values in held for value in values if isinstance(value, Tensor) and not is_absent(value)]
        before = _summary(state)
        if self._counters:
            self._try_later_counters()
        output = self._replay()
        # BatchNorm's kernels write with no new version. What many blocks share is read by the first and the last.
        if not all(each.has_its_values() for each in (*self._own, *(b for b in self._borrowed.values() if b.unread))):
            raise InputChanged
        if _summary(state) != before:
            raise self._refusal("it changes a weight or a tensor attribute in place, which would be done twice")
        self._compare(output)
        return output

    def _try_later_counters(self) -> None:
        """Recomputing advances a counter twice, which may change nothing until a warm-up ends."""
        attributes = Attributes(self._modules)
        try:
            for module, name, value in self._counters:
                vars(module)[name] = spoiled(value)
            # The hooks hide this run from the checkpoint.
            with saved_tensors_hooks(Tensor.detach, Tensor.detach), checked_on_host(self._random.device):
                output = self._replay()
        except Exception:  # no real run has such values, and the next replay notices a changed input too
            return
        finally:
            attributes.restore()
        self._compare(output)

    def _compare(self, output: Any) -> None:
        if not _agree(self._fingerprint or [], output, tf32.may_run(self._random.device, self._modules)):
            if self._start is None:
                self._keep_state()
            raise self._refusal("its output depends on state that truefit cannot put back, such as a Python counter")

    def _keep_state(self) -> None:
        if self._shared.stateful is not None:
            self._shared.stateful.add(self._modules[0])
            raise InputChanged

    def _refusal(self, cause: str) -> PlanError:
        return PlanError(
            f"{self._name} cannot be recomputed: {cause}. Keep that state in a buffer, or leave recompute out."
        )

    def _replay(self) -> Any:
        if not all(each.stands_for(each.tensor) for each in (*self._own, *self._borrowed.values())):
            raise InputChanged
        args, kwargs = _replica(self._kept, self._lend, {})
        attributes = Attributes(self._modules)
        now = None if self._start is None else _state_of(self._modules, self._random.device)
        if self._start is not None:
            self._start.restore()
        self._attributes.restore(replayed_only=True)
        self._shared.replaying.append(self._name)
        self._recomputing = True
        toggled = [weight for weight, trained in self._trained.items() if weight.requires_grad != trained]
        for weight in toggled:  # as a GAN does after calling its critic
            weight.requires_grad_(not weight.requires_grad)
        try:
            with randomness.aside(self._random.device), self._buffers.lent():
                self._random.restore()
                return self._forward(*args, **kwargs)
        finally:
            self._recomputing = False
            self._shared.replaying.pop()
            for weight in toggled:
                weight.requires_grad_(not weight.requires_grad)
            attributes.restore(replayed_only=True)
            if now is not None:
                now.restore()

    def _keep(self, tensor: Tensor, in_object: bool) -> Tensor:
        carried = in_object and not self._copy_inputs and tensor.grad_fn is not None and is_dense(tensor)
        if carried and (known := self._shared.carried.get(tensor)) and known.stands_for(tensor):
            self._borrowed[id(known.tensor)], known.unread = known, True
            return known.tensor
        kept = (tensor.detach().clone() if self._copy_inputs else tensor.detach()).requires_grad_(tensor.requires_grad)
        self._own.append(_Input(kept, carried=carried, audit=self._audit))
        if carried:
            replaying = self._shared.replaying  # a hook that held the call would keep the cache until a collection
            kept.register_hook(lambda _: _trip("One of the blocks", bool(replaying)))
            self._shared.carried[tensor] = self._own[-1]
        elif self._shared.activations is not None:
            self._offloaded.append(self._shared.activations.add(kept))
        return kept

    def _lend(self, kept: Tensor, _: bool) -> Tensor:
        if id(kept) in self._borrowed:
            return kept
        tensor = kept.detach().requires_grad_(kept.requires_grad)
        if tensor.requires_grad:
            tensor.register_hook(lambda _: _trip(self._name, self._recomputing))
        return tensor.clone() if self._copy_inputs else tensor


def _state_of(modules: list[nn.Module], device: torch.device) -> Snapshot:
    return Snapshot(modules, device, attributes=True, outside=[reached_by(modules)])


def _trip(name: str, recomputing: bool) -> None:
    """Nothing goes backwards through a recomputation, unless the block has leaked one of its tensors."""
    if not recomputing:
        raise PlanError(
            f"{name} cannot be recomputed: it stores a tensor outside itself, such as an auxiliary loss in "
            "a global list, which would be counted twice. Return it, or keep it in an attribute of the block."
        )


def _stamp(tensor: Tensor) -> Hashable:
    """A stand-in that blocks share can also be changed for the others by `detach_`, or by assigning to `.data`."""
    return torch_private.version(tensor), tensor.requires_grad, view_of(tensor)


def _replica(value: Any, convert: Callable[[Tensor, bool], Tensor], seen: dict[int, Any], depth: int = 0) -> Any:
    """A copy of the containers and objects among a block's arguments, since it may add to them, as to a KV cache."""
    if type(value) in tree.ATOMS:
        return value
    if id(value) in seen:
        return seen[id(value)]
    if isinstance(value, Tensor):
        result = value if isinstance(value, nn.Parameter) else convert(value, depth > 0)
    elif (pairs := tree.children(value)) is not None:
        result = tree.rebuild(value, [(key, _replica(child, convert, seen, depth)) for key, child in pairs])
    elif pyg.is_graph(value):
        result = pyg.mapped(lambda part: _replica(part, convert, seen, depth), value)
    elif depth < _OBJECT_DEPTH and _is_plain_object(value):
        result = seen[id(value)] = copy.copy(value)
        if result is not value:
            parts = [(name, part) for name, part in vars(value).items() if type(part) not in tree.ATOMS]
            vars(result).update({name: _replica(part, convert, seen, depth + 1) for name, part in parts})
    else:
        return value
    seen[id(value)] = result
    return result


def _is_plain_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, type(torch))


def _summary(tensors: list[Tensor]) -> str:
    """It changes with their values. A probe is shown only the copies that this makes, and is spared the rest."""
    with torch_private.function_modes_off():
        copied = [t for t in tensors if not (_is_read_in_place(t) or isinstance(t, Offloaded))]
        with torch_private.modes_off():
            unseen = _fingerprint([t for t in tensors if _is_read_in_place(t)])
        return repr([*unseen, *_fingerprint(copied), *(t.backing.writes for t in tensors if isinstance(t, Offloaded))])


def _is_read_in_place(tensor: Tensor) -> bool:
    wide = tensor.dtype in (torch.float32, torch.float64)
    return is_dense(tensor) and (tensor.numel() <= _NEGLIGIBLE or (wide and tensor.is_contiguous()))


def _fingerprint(output: Any) -> list[float]:
    values = [t.detach() for t in tree.tensors(output) if t.is_floating_point() and t.layout == torch.strided]
    return [rounding.norm(part) for t in values for part in (t, t.flatten()[::7])]


def _agree(before: list[float], output: Any, coarse: bool) -> bool:
    dtypes = [tensor.dtype for tensor in tree.tensors(output)]
    # Some kernels of a GPU add in another order each time.
    allowed = rounding.tolerance(rounding.coarsest_epsilon(dtypes, tf32=coarse)) / 100
    after = _fingerprint(output)
    if len(before) != len(after):
        return False
    return all(abs(a - b) <= allowed * a or repr(a) == repr(b) for a, b in zip(before, after, strict=True))
