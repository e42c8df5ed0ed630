"""Following a few rows through every operator, element by element, to show that they stay apart.

Agreement of numbers on a few rows says nothing of a threshold that only many reach. What depends on what does.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from truefit.core import torch_private, tree
from truefit.core.absent import is_dense
from truefit.core.torch_private import TorchDispatchMode, modes_off
from truefit.engine.head.logits import Logits
from truefit.engine.microbatch import owners as rules
from truefit.engine.microbatch.marks import Kind, Mark, Marks
from truefit.engine.microbatch.masks import Draw, can_give, is_draw, memory_order
from truefit.engine.microbatch.owners import Owners
from truefit.engine.tracing.rows import plain_name
from truefit.engine.tracing.sites import Site, is_trusted, site_of

_READS = frozenset(("tolist", "numpy", "array", "repr", "format", "dlpack"))  # into Python, with no operator
_SCALARS = frozenset(("_local_scalar_dense", "equal", "allclose", "is_nonzero"))
_UNIFORM = frozenset(
    ("zeros", "ones", "full", "empty", "empty_strided", "new_zeros", "new_ones", "new_full", "new_empty")
)
_ON_POSITIONS = frozenset(("add", "sub", "mul", "_to_copy", "clone", "copy", "cat", "stack", "repeat", "index"))
_SIZES = frozenset(("len", "numel", "nelement", "size", "shape"))
_CUTS = frozenset(("narrow", "split", "chunk", "tensor_split", "split_with_sizes"))
_SHARED_DRAW = "draws once for the whole batch"


class Tracker(TorchDispatchMode):
    """`fewer` is one that has seen the same code on a row less, which shows what is as large as the batch.

    Attributes:
        doubt: the first thing seen that rules a split out, whether or not it reaches the result.
        inconclusive: a mask that picked from too few rows to show what is done with several.
        draws: each random draw in order, or None for one that no micro-batch can be given its part of.
        sites: the torch functions that were called.
        has_hooks: whether a gradient hook was registered, or a custom backward of the user's met.
        steers_gradients: whether a line of the user's cuts a tensor from the graph.
    """

    def __init__(
        self,
        rows: int,
        fewer: "Tracker | None" = None,
        *,
        may_read_sums: bool = False,
        lenient: bool = False,
        is_told: Callable[[], bool] = lambda: False,
    ) -> None:
        """While `is_told`, a count is replaced by that of the whole batch, and so is a constant.

        A `lenient` one lets values go into Python, and a draw serve all rows.
        """
        super().__init__()
        self.doubt: str | None = None
        self.inconclusive: str | None = None
        self.draws: list[Draw | None] = []
        self.sites: set[Site] = set()
        self.has_hooks = self.steers_gradients = self._in_backward = False
        self._rows, self._may_read_sums, self._lenient, self._is_told = rows, may_read_sums, lenient, is_told
        self.marks = Marks()
        self.read = self.marks.read
        self._followed: set[Any] = set()
        self._shapes: dict[Hashable, torch.Size] = {}
        self._fewer: Mapping[Hashable, torch.Size] | None = None if fewer is None else fewer._shapes
        self._visits: Counter[Hashable] = Counter()
        self._site: Site | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        with torch_private.eager(), _Functions(self._call), self:
            yield

    def mark_rows(self, tensor: Tensor, dim: int) -> None:
        if self._fewer is not None and is_dense(tensor):
            self._write(tensor, Mark(owners=rules.in_blocks(self._rows, tensor.shape, dim)))

    def mark_row(self, tensor: Tensor, row: int) -> None:
        self._write(tensor, Mark(owners=np.array(1 << row, np.uint8)))

    def follow_backwards(self, tensors: list[Tensor]) -> None:
        """Runs the backward of each custom autograd.Function of the user's that has made one of these tensors."""
        for tensor in tensors if self._fewer is not None else ():
            with torch_private.function_modes_off():
                node, number = tensor.grad_fn, tensor.output_nr
            if isinstance(node, BackwardCFunction) and node not in self._followed:
                self._followed.add(node)
                if not is_trusted(torch_private.function_of(node).__module__):
                    self.has_hooks = True
                    self._follow_gradient(tensor, partial(torch_private.run_node, node, number))

    def _follow_gradient(self, tensor: Tensor, function: Callable[[Tensor], Any]) -> None:
        with modes_off(), torch.no_grad():
            if any(result.any() for result in tree.tensors(function(torch.zeros_like(tensor)))):
                self.note("a custom backward or a hook adds a gradient of its own, such as that of an auxiliary loss")
            if (mark := self.read(tensor)).owners is None:
                return
            self._write(gradient := torch.ones_like(tensor), Mark(owners=mark.owners, learned=True))
        self._in_backward = True
        with torch.no_grad(), _Functions(self._call):
            results = function(gradient)
        self._in_backward = False
        for found in map(self.read, tree.tensors(results)):
            if found.kind in (Kind.MIXED, Kind.POSITIONS):
                self.note(f"in a backward pass, {found.cause}")

    def dim_of_rows(self, shape: torch.Size, fewer: torch.Size, owners: Owners | None) -> int | None:
        """The one dimension along which a tensor has its rows, in order and in equal parts, if there is one."""
        dims = [dim for dim, (a, b) in enumerate(zip(shape, fewer, strict=False)) if a != b]
        if len(shape) != len(fewer) or len(dims) != 1:
            return None
        if shape[dim := dims[0]] * (self._rows - 1) != fewer[dim] * self._rows:
            return None
        return dim if owners is None or not (owners & ~rules.in_blocks(self._rows, shape, dim)).any() else None

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = plain_name(function)[0]
        self.sites.add(site := site_of(name))
        self.has_hooks |= name in ("register_hook", "retain_grad")
        self.steers_gradients |= name in ("detach", "data", "set_grad_enabled") and bool(site.file) and not site.trusted
        if self._fewer is not None and args and torch.is_tensor(args[0]) and not torch_private.in_function_transform():
            with modes_off():
                self._site = site
                if name in _READS:
                    self._note_read(args[0])
                elif name == "backward":
                    self.note(f"{site} makes a backward pass of its own")
                elif name == "grad" and function is not torch.autograd.grad and not (site.trusted or self._lenient):
                    self.note(f"{site} reads a gradient, of which a micro-batch has only a part")
                elif not site.trusted:
                    self._note_counting(name, self.read(args[0]), _cut_dims(name, args, kwargs), args[1:])
            if name == "register_hook":
                self._follow_gradient(*args)
        if not torch_private.in_function_transform():
            self.follow_backwards([t for t in tree.tensors((args, kwargs)) if not isinstance(t, Logits)])
        put_off = bool(args) and isinstance(args[0], Logits)
        # These read values for their own use alone.
        own = (
            put_off or name in ("ctc_loss", "gaussian_nll_loss") or (name == "one_hot" and len(args) + len(kwargs) > 1)
        )
        self._site = site._replace(trusted=site.trusted or own)
        try:
            result = function(*args, **kwargs)
            if put_off and name == "cross_entropy" and args[0].projection.bypassed:
                with modes_off():
                    self._follow_chunks(args[0], result)
        finally:
            self._site = None
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if getattr(op, "is_view", False) or torch.Tag.inplace_view in getattr(op, "tags", ()):
            return result
        with modes_off():
            name, outputs = torch_private.operator_name(op).rstrip("_"), tree.tensors(result)
            given = torch_private.arguments_by_name(op, args, kwargs)
            call = rules.Call(op, name, given, outputs, lambda t: self.read(t).owners if torch.is_tensor(t) else None)
            if name in _SCALARS:
                for tensor in call.inputs:
                    self._note_read(tensor)
            elif outputs and name != "_unsafe_view":
                self._follow(call)
        return result

    def _follow(self, call: rules.Call) -> None:
        self._visits[place := (self._site, call.name)] += 1
        key, shape = (place, self._visits[place]), call.outputs[0].shape
        self._shapes[key] = shape
        if self._fewer is None:
            return
        marks = [self.read(tensor) for tensor in call.inputs]
        if is_draw(call.op, call.given):
            found = self._drawn(call, self._fewer.get(key), marks)
        elif call.name.endswith("_like") or call.name == "zero":
            found = [Mark(owners=marks[0].owners)]
        elif not call.inputs or call.name.startswith("new_") or call.name == "lift_fresh":
            found = [self._made(call, self._fewer.get(key, shape))]
        else:
            found = self._computed(call, marks[1:] if call.name in ("copy", "fill") else marks)
        learned = any(mark.learned for mark in marks) and not call.name.endswith("_like")
        picks = call.name == "nonzero" or (
            call.name in ("index", "masked_select") and any(map(_is_mask, call.inputs[1:]))
        )
        picked = any(mark.picked or (picks and rules.varies(mark.owners)) for mark in marks)
        picked = picked and call.name not in rules.WRITES_AT_INDICES and call.name != "masked_scatter"
        for output, mark in zip(call.outputs, found + found[-1:] * len(call.outputs), strict=False):
            mark = replace(mark, learned=learned and output.is_floating_point(), picked=picked and output.ndim > 0)
            is_count = (mark.kind is Kind.SUM or (call.name == "any" and mark.kind is Kind.MIXED)) and not mark.learned
            told = is_count and all(source.kind is Kind.ROWS for source in marks) and self._is_told()
            self._write(output, Mark() if told else mark)

    def _made(self, call: rules.Call, fewer: torch.Size) -> Mark:
        """A tensor that is made of nothing belongs to the rows if it is as large as they are many."""
        if (shape := call.outputs[0].shape) == fewer:
            return Mark()
        if call.name == "arange":
            return Mark(Kind.POSITIONS, f"{self._where()} numbers the rows")
        if call.name not in _UNIFORM:
            return Mark(Kind.MIXED, f"{self._where()} has a value for each place in the batch")
        dim = None if self._is_trusted() else self.dim_of_rows(shape, fewer, None)
        return Mark(owners=None if dim is None else rules.in_blocks(self._rows, shape, dim))

    def _drawn(self, call: rules.Call, fewer: torch.Size | None, marks: list[Mark]) -> list[Mark]:
        output = call.outputs[0]
        if call.given.get("generator") not in (None, torch.default_generator):
            self.note(f"{self._where()} draws from a generator of its own")
        reads = not can_give(call.name, call.given) or call.name == "bernoulli"
        if reads and call.inputs:
            found = self._computed(call, marks)
        else:
            found = [Mark(owners=marks[0].owners if marks else None)]
        shared = fewer in (None, output.shape) and found[0].owners is None
        dim = None if fewer is None else self.dim_of_rows(output.shape, fewer, found[0].owners)
        given = can_give(call.name, call.given) and (shared or dim is not None) and output.is_cpu
        self.draws.append(Draw(call.name, dim, memory_order(output)) if given else None)
        # Dropout on a table of positions is a library's, and every micro-batch is given its mask.
        if shared and (self._lenient or (call.name == "bernoulli" and self._is_trusted())):
            return found
        if shared or call.name == "randperm":
            return [Mark(Kind.MIXED, f"{self._where()} {_SHARED_DRAW}")]
        if dim is not None and found[0].kind is Kind.ROWS:
            found[0].owners = rules.in_blocks(self._rows, output.shape, dim)
        elif found[0].owners is None and found[0].kind is Kind.ROWS and not self._is_trusted():
            return [Mark(Kind.MIXED, f"{self._where()} draws noise that cannot be told apart by rows")]
        return found

    def _computed(self, call: rules.Call, marks: list[Mark]) -> list[Mark]:
        if call.name == "lt" and _is_zero(call.given.get("other")) and self._is_uniform_draw(marks[0]):
            return [Mark()]  # a layer that is dropped at a rate of 0
        if "grouped_mm" in call.name and self._is_trusted():
            marks = marks[:2]
        top, where = max(marks, key=lambda mark: mark.kind, default=Mark()), self._where()
        has_rows = any(mark.owners is not None for mark in marks)
        if top.kind is Kind.SUM and has_rows and call.name != "copy":
            return [Mark(Kind.MIXED, f"a sum over the batch goes back into its rows, in {where}")]
        if top.kind >= Kind.SUM or not (has_rows or top.kind):
            return [Mark(top.kind, top.cause)]
        is_own = top.cause.startswith("`embedding_bag`")  # it numbers the bags of a matrix itself
        if "embedding_bag" in call.name and is_own and not call.given["scale_grad_by_freq"]:
            return [Mark(owners=rules.equal_bags(call)), Mark()]
        if top.kind is Kind.POSITIONS and (mark := self._of_positions(call, top)):
            return [mark]
        if routed := self._routed(call, marks):
            return routed
        rule = rules.rule_for(call.op, call.name)
        if rule is None and not rules.varies(involved := rules.merged(_all(mark.owners) for mark in marks)):
            return [Mark(owners=involved)]
        if rule is None and not self._is_trusted():
            cause = f"{where} is not known to keep rows apart"
            if torch.Tag.dynamic_output_shape in call.op.tags:  # its size may steer what follows
                self.note(cause)
            return [Mark(Kind.MIXED, cause)]
        if rule is None:
            return [self._guessed(call)]
        found = rule(call)
        adds = call.name in rules.SUMS or (rules.is_loss(call.name) and call.given.get("reduction"))
        joined = Mark(Kind.SUM if adds else Kind.MIXED, f"{where} works across the rows of the batch")
        return [joined if rules.joins_rows(owners) else Mark(owners=owners) for owners in found]

    def _guessed(self, call: rules.Call) -> Mark:
        """A library's own kernel, such as another attention. Only the comparison of numbers tests it."""
        first = call.owners_of(call.inputs[0])
        alike = first is not None and first.ndim and first.shape[:1] == call.outputs[0].shape[:1]
        lone = replace(call, given={"self": call.inputs[0]})
        owners = rules.rows_first(lone)[0] if alike and len(call.outputs) == 1 else None
        return Mark(owners=None if rules.joins_rows(owners) else owners)

    def _of_positions(self, call: rules.Call, positions: Mark) -> Mark | None:
        """None if they are used as indices into rows, which the owners follow."""
        values = [t for name, value in call.given.items() if name not in rules.INDICES for t in tree.tensors(value)]
        marks, trusted = list(map(self.read, values)), self._is_trusted()
        if all(mark.kind is Kind.ROWS for mark in marks):
            if trusted or call.name in rules.WRITES_AT_INDICES or any(mark.owners is not None for mark in marks):
                return None
        elif _is_integer(call.outputs[0]) and (trusted or call.name in _ON_POSITIONS):
            return Mark(Kind.POSITIONS, positions.cause)
        return Mark(Kind.MIXED, f"{positions.cause}, and {self._where()} computes with their places in the batch")

    def _routed(self, call: rules.Call, marks: list[Mark]) -> list[Mark] | None:
        """For the operators that pick rows by their values, where a few rows may not show what many would."""
        given, where, trusted = call.given, self._where(), self._is_trusted()
        indices = [t for name in rules.INDICES for t in tree.tensors(given.get(name))]
        masks = [index for index in indices if index.dtype == torch.bool and call.name != "masked_fill"]
        for mask in call.inputs if call.name == "nonzero" else masks:
            owners = call.owners_of(mask)
            if owners is not None and rules.varies(owners):
                if not trusted and not rules.varies(owners[mask.cpu().bool().numpy()]):
                    self.inconclusive = f"{where} picks rows that are too rare to be followed"
                if call.name == "nonzero":
                    return [Mark(Kind.POSITIONS, f"{where} lists rows")]
        if call.name == "nonzero":
            return [Mark(owners=_all(marks[0].owners))]
        if call.name == "sort" and trusted and _is_integer(call.inputs[0]) and marks[0].owners is not None:
            if rules.varies(marks[0].owners, [given["dim"]]):
                moved = np.take_along_axis(marks[0].owners, call.outputs[1].cpu().numpy(), given["dim"])
                return [Mark(owners=moved), Mark(Kind.POSITIONS, f"{where} sorts the rows")]
        elif call.name in ("histc", "bincount") and rules.varies(marks[0].owners):
            return [Mark(Kind.SUM, f"{where} works across the rows of the batch")]
        elif call.name == "embedding" and given["scale_grad_by_freq"]:
            return [Mark(Kind.MIXED, f"{where} has scale_grad_by_freq, which counts the tokens of all rows")]
        elif (
            not masks and all(self.read(index).kind is Kind.ROWS for index in indices) and self._may_meet(call, indices)
        ):
            source = call.inputs[-1]
            is_tally = (
                call.name == "scatter_add" and source.ndim == 1 and marks[0].owners is None and not marks[-1].learned
            )
            return [Mark(Kind.SUM if is_tally else Kind.MIXED, f"{where} picks or groups rows by their values")]
        return None

    def _may_meet(self, call: rules.Call, indices: list[Tensor]) -> bool:
        """Whether indices that rows hold could lead to other rows, or lead several to one place."""
        given = call.given
        owned = [owners for index in indices if (owners := call.owners_of(index)) is not None]
        if not owned or "mask" in given:
            return False
        if "dim" in given:
            dims = [given["dim"]]
        else:
            dims = [0] if call.name == "embedding" else [d for d, i in enumerate(given["indices"]) if i is not None]
        if rules.varies(call.owners_of(call.inputs[0]), dims):
            return True
        along = dims if call.name.startswith("scatter") else None
        return call.name in rules.WRITES_AT_INDICES and any(rules.varies(owners, along) for owners in owned)

    def _follow_chunks(self, logits: Logits, loss: Tensor) -> None:
        mark = self.read(logits)
        if mark.kind is not Kind.ROWS:
            mark = Mark(Kind.MIXED, mark.cause)
        elif mark.owners is not None:
            mark = Mark(owners=mark.owners.squeeze(logits.axis)) if loss.ndim else Mark(Kind.SUM)
        self._write(loss, replace(mark, learned=True))

    def _write(self, tensor: Tensor, mark: Mark) -> None:
        if is_dense(tensor):
            self.marks.write(tensor, mark)
        elif mark.kind or mark.owners is not None:
            self.note(f"{self._where()} makes a kind of tensor whose rows cannot be followed")

    def _note_counting(self, name: str, mark: Mark, cut: list[int], options: tuple[Any, ...]) -> None:
        if rules.varies(mark.owners, cut) or (cut and mark.kind is Kind.POSITIONS):
            self.note(f"{self._site} takes a part of the rows by their place in the batch")
        elif self._in_backward and name in _SIZES and rules.varies(mark.owners, options[:1] or None):
            if not self._lenient:  # no pass on many rows runs it, so none would show a threshold
                self.note(f"{self._site} takes the number of rows into Python, in a backward pass")
        elif mark.picked and name in _SIZES and options in ((), (0,)) and not self._lenient:
            self.note(f"{self._site} takes the number of picked rows into Python, where it may steer what is computed")

    def _note_read(self, tensor: Tensor) -> None:
        mark = self.read(tensor)
        if self._lenient or self._site is None or (self._site.trusted and _SHARED_DRAW not in mark.cause):
            return
        if _SHARED_DRAW in mark.cause:
            self.note(mark.cause)
        elif mark.owners is not None or (mark.kind and not (mark.kind is Kind.SUM and self._may_read_sums)):
            self.note(f"{self._site} takes a value from the batch into Python, where it may steer what is computed")

    def note(self, doubt: str) -> None:
        self.doubt = self.doubt or doubt

    def _is_uniform_draw(self, mark: Mark) -> bool:
        return mark.cause.startswith("`rand`") and _SHARED_DRAW in mark.cause and self._is_trusted()

    def _is_trusted(self) -> bool:
        return self._site is not None and self._site.trusted

    def _where(self) -> Site:
        return self._site or site_of("an operator")


class _Functions(TorchFunctionMode):
    def __init__(self, call: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._call = call

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(function, args, {**(kwargs or {}), **torch_private.dropped_arguments(function)})


def _cut_dims(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    """The dimensions of which a function takes a part. On a few rows that part may be all, and no operator runs."""
    if name in _CUTS:
        return [kwargs.get("dim", args[place] if len(args) > (place := 1 if name == "narrow" else 2) else 0)]
    if name not in ("getitem", "setitem"):
        return []
    parts = [part for part in (args[1] if isinstance(args[1], tuple) else args[1:2]) if part is not None]
    spans = [
        part.ndim if torch.is_tensor(part) and part.dtype == torch.bool else int(part is not ...) for part in parts
    ]
    dims, dim = [], 0
    for part, span in zip(parts, spans, strict=True):
        if isinstance(part, slice) and any(bound is not None for bound in (part.start, part.stop, part.step)):
            dims.append(dim)
        dim += args[0].ndim - sum(spans) if part is ... else span
    return dims


def _all(owners: Owners | None) -> Owners | None:
    return None if owners is None else np.bitwise_or.reduce(owners, axis=None, keepdims=True).reshape(1)[0, ...]


def _is_mask(tensor: Tensor) -> bool:
    return tensor.dtype == torch.bool


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def _is_zero(value: Any) -> bool:
    return isinstance(value, int | float) and value == 0
