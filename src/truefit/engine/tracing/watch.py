"""Watching one micro-batch go through the user's code, without changing what is computed."""

import inspect
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from truefit.core import torch_private, tree
from truefit.core.errors import Unsplittable
from truefit.engine.tracing import graph_rows
from truefit.engine.tracing import rows as rules
from truefit.engine.tracing.counts import Counts
from truefit.engine.tracing.formula import SLOT, Call, Formula, Given, Node, Reduction
from truefit.engine.tracing.rows import Layout, Rows
from truefit.engine.tracing.sites import CallLog
from truefit.integrations.pyg import structure as pyg

_ESCAPES = frozenset(("item", "tolist", "numpy", "array", "__bool__", "__int__", "__float__", "__index__"))
_SIZES = frozenset(("len", "numel", "nelement", "size", "shape"))
_REGISTERED = "an adapter_loss"
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))


class _Scalar:
    """The mark of a tensor that holds a node of the formula, for as long as nothing changes it unseen."""

    def __init__(self, node: Node, tensor: Tensor, *, is_tally: bool = False) -> None:
        """A tally counts the rows of each kind. It may route them too, which only the Tracker tells from mixing."""
        self.is_tally = is_tally
        self.node, self._version, self._origin = node, torch_private.version(tensor), tensor.grad_fn

    def describes(self, tensor: Tensor) -> bool:
        return self._version == torch_private.version(tensor) and self._origin is tensor.grad_fn


class Watch(TorchFunctionMode):
    """Marks each tensor that depends on the batch as rows, or as a node of the loss's formula.

    Attributes:
        strict: whether a function that is not known to keep rows apart counts as mixing them.
    """

    def __init__(
        self,
        data: Any,
        rows: int,
        model: nn.Module,
        *,
        tolerant: bool,
        counts: Counts | None = None,
        log: CallLog | None = None,
    ) -> None:
        super().__init__()
        self.strict, self.log = False, log or CallLog()
        self._rows, self._model, self._tolerant = rows, model, tolerant
        self._marks: dict[int, tuple[weakref.ref[Tensor], Rows | _Scalar]] = {}
        self._branches: list[tuple[Node, bool]] = []
        self._counts = counts or Counts()
        self._escape: str | None = None
        self._graph_sizes: set[int] | None = None  # the numbers of nodes and edges that Python has seen
        for leaf in tree.leaves(data):
            if isinstance(leaf, Tensor):
                if leaf.ndim and len(leaf) == rows:
                    self._mark(leaf, Rows(Layout.FIRST))
                elif leaf.ndim and len(leaf) > 1:
                    self._mark(leaf, Rows(Layout.UNKNOWN))
            elif pyg.is_graph(leaf):
                self._graph_sizes = {*(self._graph_sizes or ()), *graph_rows.stated_sizes(leaf)}
                for tensor, mark in graph_rows.marks(leaf):
                    self._mark(tensor, mark)
            elif hasattr(leaf, "to_dict"):
                for tensor in tree.tensors(leaf.to_dict()):
                    self._mark(tensor, Rows(Layout.UNKNOWN))

    @contextmanager
    def active(self) -> Iterator[None]:
        with torch_private.eager(), self:
            yield

    def depends_on_batch(self, tensor: Tensor) -> bool:
        return self._read(tensor) is not None

    def mixing(self, value: Any) -> str | None:
        """Why a model's output is not one result for each row, if it is not."""
        for tensor in tree.tensors(value):
            if isinstance(mark := self._read(tensor), Rows) and mark.mixed:
                return mark.mixed
        return None

    def forgive(self, value: Any) -> None:
        for tensor in tree.tensors(value):
            if isinstance(mark := self._read(tensor), Rows):
                self._mark(tensor, replace(mark, mixed=None))

    def describe(self, tensor: Tensor) -> Rows | Node | None:
        mark = self._read(tensor)
        return mark.node if isinstance(mark, _Scalar) else mark

    def adopt(self, tensor: Tensor, description: Rows | Node) -> None:
        """For a tensor that was made out of sight, such as on another stage."""
        self._mark(tensor, description if isinstance(description, Rows) else _Scalar(description, tensor))

    def is_reduced(self, tensor: Tensor) -> bool:
        return isinstance(self._read(tensor), _Scalar)

    def formula(
        self,
        total: Tensor,
        count: Any = None,
        registered: Tensor | None = None,
        logs: Mapping[str, Any] = {},
        *,
        trust_total: bool = False,
    ) -> Formula:
        """The formula of `total / count + registered`. With `trust_total`, the total is one sum as it stands."""
        mark = self._read(total)
        node: Node
        if count is not None and (trust_total or not isinstance(mark, _Scalar)):
            node = Reduction(total, None, None, self._mixing_under(mark))
        elif isinstance(mark, _Scalar):
            node = mark.node
        else:
            unseen = "the loss comes from no tensor of the batch; make the tensors in collate, not in the step"
            cause = self._mixing_under(mark) or ("the loss is no sum or mean over the rows" if mark else unseen)
            node = Reduction(total, self._rows, None, cause)
        divisor = None
        if count is not None:
            mark = self._read(count) if isinstance(count, Tensor) else None
            divisor = mark.node if isinstance(mark, _Scalar) else Given(count, declared=True)
            node = Call(torch.div, ((SLOT, SLOT), {}), [node, divisor], in_place=False)
        terms = None if registered is None else self._node_of(registered, _REGISTERED)
        logged = {name: self._node_of(value, f"the logged {name!r}") for name, value in logs.items()}
        formula = Formula(node, divisor, self._branches, self._counted(), self._rows, terms, logged)
        formula.mixed = formula.mixed or self._escape
        return formula

    def formula_of_terms(self, registered: Tensor) -> Formula:
        return Formula(self._node_of(registered, _REGISTERED), None, self._branches, self._counted(), self._rows)

    def _counted(self) -> set[float]:
        values, sizes = self._counts.values, self._graph_sizes
        if not sizes:
            return values
        # Beside a count of 0, a 1 may be `max(count, 1)`, and graphs have many a size of 1 that it could pass for.
        return values | (sizes - {1} if 0 in values | sizes else sizes)

    def _node_of(self, value: Any, what: str) -> Node:
        if isinstance(mark := self._read(value), Rows):
            cause = f"{what} is no sum or mean over the rows"
            return Reduction(value, self._rows, None, f"{cause} ({mark.mixed})" if mark.mixed else cause)
        return mark.node if mark else Given(value)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = (kwargs or {}) | torch_private.dropped_arguments(function)
        return self.log.run(function, args, kwargs, partial(self._call, function, args, kwargs))

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, in_place = rules.plain_name(function)
        if name == "backward":
            self._escape = f"{_here(name)} makes a backward pass of its own"
        read = args[:1] if name in rules.READS_ONE else () if name in rules.READS_NONE else (*args, *kwargs.values())
        known = self._marks
        marked = [(t, mark) for t in _tensors(read) if id(t) in known and (mark := self._read(t)) is not None]
        if not marked:
            return function(*args, **kwargs)
        if name in _ESCAPES or getattr(function, "__name__", "") in _ESCAPES:
            return self._escaped(marked[0][1], function(*args, **kwargs))
        if all(isinstance(mark, _Scalar) for _, mark in marked):
            result = self._extend_formula(function, name, args, kwargs, in_place)
            if all(mark.is_tally for _, mark in marked if isinstance(mark, _Scalar)):
                for output in _tensors((result,)):
                    if isinstance(extended := self._read(output), _Scalar):
                        extended.is_tally = True
            return result
        if name == "batch_norm":
            self._refuse_batch_statistics(args, kwargs)
        result = function(*args, **kwargs)
        if not in_place and self._graph_sizes is None and (carried := rules.carried_on(name, args, marked, result)):
            self._mark(result, carried)
            return result
        if name in _SIZES and getattr(marked[0][1], "picked", False):
            self._measured(marked[0][0])
        elif name.startswith("unique") and not self._inside_model():
            self._escape = f"{_here(name)} works across the rows of the batch"
        outputs = [args[0]] if in_place and args else _tensors((result,))
        if outputs:
            self._follow_rows(function, name, args, kwargs, marked, outputs)
            if in_place and (base := torch_private.view_base(outputs[0])) is not None:
                earlier = self._read(base)
                layout = earlier.layout if isinstance(earlier, Rows) else Layout.UNKNOWN
                self._mark(base, Rows(layout, self.mixing([base, outputs[0]]), learned=True))
        return result

    def _follow_rows(
        self,
        function: Any,
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        marked: list[tuple[Tensor, Rows | _Scalar]],
        outputs: list[Tensor],
    ) -> None:
        sources = [(tensor, mark) for tensor, mark in marked if isinstance(mark, Rows)]
        mixed = next((mark.mixed for _, mark in sources if mark.mixed), None)
        # The gradient of a sum over rows belongs to the rows again, as in a gradient penalty.
        has_sums = any(isinstance(mark, _Scalar) and not mark.is_tally for _, mark in marked)
        if has_sums and function is not torch.autograd.grad:
            mixed = mixed or f"a sum over the batch goes back into its rows, in {_here(name)}"
        (tensor, rows), result = sources[0], outputs[0]
        single = all(mark.layout is Layout.SINGLE for _, mark in sources)
        dims = rules.acts_on(name, args, kwargs, tensor.ndim)
        crosses = dims is not None and rules.crosses_rows(dims, tensor, rows)
        loss = rules.loss_arguments(function, args, kwargs)
        picked = any(mark.picked for _, mark in sources) or rules.picks(name, sources)
        learned = any(mark.learned for _, mark in sources) or any(isinstance(a, nn.Parameter) for a in args)
        learned = result.requires_grad or (learned and result.is_floating_point())

        of_graphs = self._graph_sizes is not None
        if of_graphs and not mixed and graph_rows.stretches_one_row(name, loss is not None, sources):
            mixed = f"{_here(name)} spreads one row over others, as after pooling with no size=batch.num_graphs"

        count: float | Tensor | None = None
        reduces = (crosses and name in rules.SUMS) or (
            rules.sums_products(name, result, strict=self.strict) and not single
        )
        if reduces and name == "mean":
            count = tensor.numel() // max(result.numel(), 1)
        elif reduces and name == "nanmean":
            count, reduces = float((~tensor.isnan()).sum()), result.numel() == 1
        elif loss is not None and loss["reduction"] != "none" and not single:
            count = None if loss["reduction"] == "sum" else rules.denominator(function, loss)
            reduces = count is not None or loss["reduction"] == "sum"
        is_count = name == "bincount" or (crosses and (name == "any" or (reduces and name in rules.SUMS)))
        if is_count and not (learned or mixed or result.is_complex()):
            place = None if self._inside_model() else _here(name)
            if self._counts.answer(result, count, place):
                return
            if place and name == "bincount":
                mixed = f"{place} works across the rows of the batch"
        if reduces and not result.is_complex():
            size = None if picked else tensor.numel()
            self._mark(result, _Scalar(Reduction(result.clone(), count, size, mixed), result))
            return

        if not (of_graphs or mixed or result.requires_grad) and rules.tallies(name, args, kwargs, tensor):
            self._mark(result, _Scalar(Reduction(result.clone(), None, None, None), result, is_tally=not self.strict))
            return

        layout, known = rules.follow(name, args, kwargs, sources, result)
        if loss is not None and loss["reduction"] == "none":
            known = all(mark.layout is Layout.FIRST for _, mark in sources)
        if of_graphs and graph_rows.passes_messages(name, args, sources):
            layout = Layout.FIRST
        if not mixed and crosses and rules.is_statistic(name, result if name == "cumsum" else tensor):
            mixed = f"{_here(name)} works across the rows of the batch"
        elif not mixed and name == "embedding" and kwargs.get("scale_grad_by_freq"):
            mixed = f"{_here(name)} has scale_grad_by_freq, which counts the tokens of all rows"
        elif not mixed and self.strict and not known:
            mixed = f"{_here(name)} may mix rows"
        for position, output in enumerate(outputs):
            # A recurrent layer's further results, its states, do not have the rows first.
            where = layout if position == 0 or dims is not None else Layout.UNKNOWN
            self._mark(output, Rows(where, mixed, picked, learned))

    def _extend_formula(
        self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], in_place: bool
    ) -> Any:
        operands: list[Node] = []

        def slot(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                mark = self._read(leaf)
                if not isinstance(mark, Rows):
                    keep = leaf.clone() if in_place and leaf is args[0] else leaf
                    operands.append(mark.node if mark else Given(keep))
                    return SLOT
                return torch.empty(0, dtype=leaf.dtype, device=leaf.device)  # `loss.type_as(rows)` reads no more
            if isinstance(leaf, Real) and not isinstance(leaf, bool):
                operands.append(Given(leaf))
                return SLOT
            return leaf

        template = tree.map_leaves(slot, (args, kwargs))
        result = function(*args, **kwargs)
        output = args[0] if in_place else result
        if isinstance(output, Tensor):
            call = Call(function, template, operands, in_place)
            call.detaches = not output.requires_grad and _had_gradient(args)  # under no_grad, or a comparison
            self._mark(output, _Scalar(call, output))
        elif isinstance(output, tuple | list) and _tensors((output,)):
            call = Call(function, template, operands, in_place)
            for position, part in enumerate(output):
                if isinstance(part, Tensor):
                    self._mark(part, _Scalar(Call(_item, ((SLOT, position), {}), [call], in_place=False), part))
        return result

    def _escaped(self, mark: Rows | _Scalar, value: Any) -> Any:
        """Notes a value that left torch. What Python does with it cannot be watched."""
        # An order of all nodes or edges, as EdgePooling takes, breaks its ties by what else is in the batch.
        listed = self._graph_sizes is not None and hasattr(value, "__len__")
        if listed and not self._tolerant and isinstance(mark, Rows) and mark.mixed:
            raise Unsplittable(mark.mixed)
        if self.strict:
            self._escape = f"the loss reads a tensor into Python, at {_place()}"
        if isinstance(mark, _Scalar):
            self._counts.read = True
            if isinstance(value, bool):
                self._branches.append((mark.node, value))
            elif isinstance(value, Real) and _is_plain_sum(mark.node):
                self._counts.values.add(float(value))
        return value

    def _measured(self, picked: Tensor) -> None:
        """Notes how many rows a mask picked, or how many nodes or edges there are."""
        if self._graph_sizes is not None:
            if not graph_rows.called_by_a_layer():
                self._counts.measured = True
                self._graph_sizes.update(graph_rows.sizes_shown_by(picked, self._read(picked)))
            return
        self._counts.measured = True
        if not self._inside_model():  # there, some expert's share of the rows would match any small constant
            self._counts.values.update((*picked.shape[:1], picked.numel()))

    def _inside_model(self) -> bool:
        return inside(self._model)

    def _refuse_batch_statistics(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._tolerant or not kwargs.get("training", len(args) > 5 and args[5]):
            return
        module = next(_running_modules(), None)
        name = next((name for name, candidate in self._model.named_modules() if candidate is module), "")
        raise Unsplittable(
            f"BatchNorm{f' in {name!r} ({type(module).__name__})' if name else ''} takes its statistics from all rows",
            "Put it in eval mode to freeze its statistics, or replace it with GroupNorm or LayerNorm.",
        )

    def _mixing_under(self, mark: Rows | _Scalar | None) -> str | None:
        if isinstance(mark, _Scalar):
            return Formula(mark.node, None, (), set(), self._rows).mixed
        return mark.mixed if mark else None

    def _mark(self, tensor: Tensor, mark: Rows | _Scalar) -> None:
        self._marks[id(tensor)] = (weakref.ref(tensor), mark)

    def _read(self, tensor: Tensor) -> Rows | _Scalar | None:
        entry = self._marks.get(id(tensor))
        if entry is None or entry[0]() is not tensor:
            return None
        if isinstance(entry[1], _Scalar) and not entry[1].describes(tensor):
            return Rows(Layout.UNKNOWN, "a sum over the batch goes through a custom autograd.Function or a view")
        return entry[1]


def _tensors(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += _tensors(value)
    return found


def _had_gradient(args: tuple[Any, ...]) -> bool:
    return any(tensor.requires_grad for tensor in _tensors(args))


def _item(values: Any, position: int) -> Any:
    return values[position]


def _is_plain_sum(node: Node) -> bool:
    while isinstance(node, Call) and rules.plain_name(node.function)[0] in ("detach", "cpu", "float", "double", "long"):
        node = node.operands[0]
    return isinstance(node, Reduction) and node.count is None and not node.mixed


def inside(model: nn.Module) -> bool:
    return not set(_running_modules()).isdisjoint(model.modules())


def _running_modules() -> Iterator[nn.Module]:
    """The modules whose `forward` is running, from the innermost."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "forward" and isinstance(module := frame.f_locals.get("self"), nn.Module):
            yield module
        frame = frame.f_back


def _place() -> str:
    """The line of the user's code that is running."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "an unknown line"


def _here(name: str) -> str:
    return f"`{name}` at {_place()}"
