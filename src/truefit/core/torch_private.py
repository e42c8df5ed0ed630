"""Every use of a private torch name, so that a new release of torch has one file to break."""

import logging
import math
import operator
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["TorchDispatchMode"]

Subclass = TypeVar("Subclass", bound=Tensor)

MODULE_INTERNALS = frozenset(vars(nn.Module()))
_MODULE_TABLES = tuple(name for name, value in vars(nn.Module()).items() if isinstance(value, dict))
_DICTS = frozenset((dict, OrderedDict))
# About half the operators of a pass. Their result is always their argument's memory, so who watches memory skips them.
PURE_VIEWS = frozenset(
    getattr(torch.ops.aten, name).default for name in ("detach", "view", "t", "expand", "permute", "unsqueeze")
) | {torch.ops.aten.transpose.int, torch.ops.aten.slice.Tensor, torch.ops.aten.select.int}
_SPARE_KEY = "CustomRNGKeyId"
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's live table of buffers. Writing to it runs no hook."""
    return module._buffers


def own_tables(module: nn.Module) -> list[dict[Any, Any]]:
    """The module's live tables of hooks, children, parameters and buffers."""
    tables = list(map(vars(module).get, _MODULE_TABLES))
    return tables if _DICTS.issuperset(map(type, tables)) else [t for t in tables if isinstance(t, dict)]  # type: ignore[return-value]


def module_hooks(module: nn.Module) -> list[Any]:
    tables = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return [hook for table in tables for hook in table.values()]


def in_function_transform() -> bool:
    """Whether this runs under `vmap`, `grad` or the like."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def can_replay() -> bool:
    """Function transforms bear no checkpoint, and the cache of parametrizations is gone by the backward pass."""
    return not (in_function_transform() or parametrize._cache_enabled)


def function_of(node: Any) -> type:
    """The autograd.Function that has made a node."""
    return node._forward_cls


def run_node(node: Any, number: int, gradient: Tensor) -> Any:
    """Its backward, with this gradient for one of its results and zeros for the others."""
    with modes_off():
        zeros = [gradient.new_zeros(meta.shape, dtype=meta.dtype) for meta in node._input_metadata]
    return node.apply(*zeros[:number], gradient, *zeros[number + 1 :])


def next_node_number() -> int:
    """Autograd numbers its nodes as it makes them."""
    return torch._C._autograd._get_sequence_nr()


def makes_sparse_gradient(node: Any) -> bool:
    """As that of an embedding with `sparse=True` does, or of `gather` with `sparse_grad=True`."""
    return bool(getattr(node, "_saved_sparse", False) or getattr(node, "_saved_sparse_grad", False))


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def version(tensor: Tensor) -> int:
    """A number that grows with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def arguments_by_name(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """With the defaults of those that were left out."""
    arguments = op._schema.arguments if hasattr(op, "_schema") else ()
    given = {argument.name: value for argument, value in zip(arguments, args, strict=False)} | kwargs
    return {argument.name: given.get(argument.name, argument.default_value) for argument in arguments}


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    """The arguments that an operator changes in place."""
    if op._schema.is_mutable:
        for position, argument in enumerate(op._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                yield args[position] if position < len(args) else kwargs.get(argument.name)


def function_modes_off() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


def compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def eager() -> AbstractContextManager[Any]:
    """A compiled model would hide its operators."""
    return torch.compiler.set_stance("force_eager") if compiler_loaded() else nullcontext()


def has_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except (RuntimeError, OSError):
        return False
    return True


def compiler_errors() -> type[Exception]:
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


@contextmanager
def faithful_compiler() -> Iterator[None]:
    """Inside, compiled code notices a hook that is added later, and goes backwards outside autocast, as eager does."""
    from torch._dynamo import config as tracing
    from torch._functorch import config as autograd

    with tracing.patch(skip_nnmodule_hook_guards=False), autograd.patch(backward_pass_autocast="off"):
        yield


def compiled_versions(most: int | None) -> AbstractContextManager[Any]:
    """Inside, a function is compiled in so many versions before it runs eagerly. None changes nothing."""
    if most is None:
        return nullcontext()
    from torch._dynamo import config

    return config.patch(recompile_limit=most)


def in_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def operator_name(op: Any) -> str:
    return op.overloadpacket.__name__ if hasattr(op, "overloadpacket") else ""


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values as they are stored. The public accessors refuse a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()


def storages(tensor: Tensor) -> list[torch.UntypedStorage]:
    """The memory behind a tensor, where its layout shows it."""
    if tensor.is_sparse:
        return [part.untyped_storage() for part in sparse_parts(tensor)]
    return [tensor.untyped_storage()] if tensor.layout == torch.strided and not hasattr(tensor, "backing") else []


def without_memory(
    kind: type[Subclass], shape: Sequence[int], stride: Sequence[int], offset: int, dtype: torch.dtype, device: Any
) -> Subclass:
    return Tensor._make_wrapper_subclass(kind, shape, stride, offset, dtype=dtype, device=device)


def give_memory(tensor: Tensor, plain: Tensor) -> None:
    """To one that was made without, for the code that goes to its memory with no operator."""
    with function_modes_off(), torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        Tensor.set_(tensor, plain.untyped_storage(), plain.storage_offset(), plain.shape, plain.stride())


def before_data_is_assigned(prepare: Callable[[Tensor, Tensor], None]) -> torch.library.Library:
    """While the result lives, a subclass that becomes another tensor's `.data` can first be given real memory."""
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def check(tensor: Tensor, data: Tensor) -> bool:
        with modes_off():
            prepare(tensor, data)
        with function_modes_off(), torch._C._DisableTorchDispatch():
            return op(tensor, data)

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, check, "PythonTLSSnapshot")  # a key that only subclasses and modes have
    return library


def memory_users(tensor: Tensor) -> int:
    """How many tensors have its storage."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1


def is_compact(tensor: Tensor) -> bool:
    """Whether its elements fill one stretch of memory, in any order of its dimensions."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != reach:
            return False
        reach *= size
    return True


def can_swap(tensor: Tensor) -> bool:
    """Not while a graph, a view or a weak reference has it."""
    return tensor._use_count() == 1 and not weakref.getweakrefs(tensor)  # type: ignore[attr-defined]


def swap(tensor: Tensor, other: Tensor) -> None:
    """The first becomes what the other is, and keeps its hooks."""
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    torch.utils.swap_tensors(tensor, other)
    if hooks[0] is not None:
        tensor._backward_hooks = hooks[0]
    if hooks[1] is not None:
        tensor._post_accumulate_grad_hooks = hooks[1]


@cache
def composite_kernel(op: Any) -> Callable[..., Any] | None:
    """That of one which is only made of other operators. Where autograd is off, such a one reaches a subclass."""
    key, has = torch._C.DispatchKey.CompositeImplicitAutograd, torch._C._dispatch_has_kernel_for_dispatch_key
    return partial(op._op_dk, key) if has(op.name(), key) and not has(op.name(), "CPU") else None


def subclass_functions_off() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@contextmanager
def faked() -> Iterator[None]:
    """Inside, operators work out shapes and allocate nothing. Code that reads a value raises."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    # It logs a traceback for each operator that it cannot fake, which callers expect and handle.
    logger = logging.getLogger(FakeTensorMode.__module__)
    disabled, logger.disabled = logger.disabled, True
    try:
        with FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False):
            yield
    finally:
        logger.disabled = disabled


def total_norm(tensors: list[Tensor]) -> float:
    """In a third of the time that `get_total_norm` takes on a small model."""
    if not tensors:
        return 0.0
    norms = torch._foreach_norm(tensors)
    if norms[0].is_cpu:
        return math.hypot(*map(Tensor.item, norms))
    try:
        stacked = torch.stack(norms)
    except RuntimeError:  # on several devices
        stacked = torch.stack([norm.cpu() for norm in norms])
    return math.hypot(*stacked.tolist())


AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


node_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")


def multiply_all(tensors: list[Tensor], factor: float) -> None:
    """In place, and on a GPU in a few kernels."""
    if tensors:
        torch._foreach_mul_(tensors, factor)


class PlainCpuKernels:
    """Inside, torch uses neither oneDNN nor NNPACK, so a convolution is a matrix product on its unfolded input."""

    def __enter__(self) -> None:
        self._before = torch._C._get_mkldnn_enabled(), torch._C._get_nnpack_enabled()
        self._set(False, False)

    def __exit__(self, *_: object) -> None:
        self._set(*self._before)

    @staticmethod
    def _set(onednn: bool, nnpack: bool) -> None:
        torch._C._set_mkldnn_enabled(onednn)
        torch._C._set_nnpack_enabled(nnpack)


class Detour:
    """Other kernels for some of aten's operators, below autograd and every mode. One that returns None leaves the call.

    They sit on a dispatch key that torch has no use for, and that is on only inside, for the calling thread. A dispatch
    mode would slow every operator, and under one `linalg.pinv` of complex numbers is wrong.
    """

    def __init__(self, kernels: dict[str, Callable[..., Tensor | None]]) -> None:
        self._libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        self._libraries[0].fallback(torch.library.fallthrough_kernel, _SPARE_KEY)
        self._key: Any = torch._C._parse_dispatch_key(_SPARE_KEY)
        for name, kernel in kernels.items():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            self._libraries[1].impl(name, partial(self._run, op, kernel), _SPARE_KEY, with_keyset=True)

    def taken(self) -> AbstractContextManager[Any]:
        return torch._C._IncludeDispatchKeyGuard(self._key)

    def _run(self, op: Any, kernel: Callable[..., Tensor | None], keys: Any, *args: Any, **kwargs: Any) -> Tensor:
        with function_modes_off():
            result = kernel(*args, **kwargs)
            return op.redispatch(keys.remove(self._key), *args, **kwargs) if result is None else result


def has_onednn_linear() -> bool:
    return hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


def dropped_arguments(function: Any) -> dict[str, Any]:
    """What torch forgot to hand to a function mode: `F.l1_loss` leaves out `weight`, which changes the loss."""
    if function is F.l1_loss:
        frame: Any = sys._getframe(1)
        while frame is not None:
            if frame.f_code is F.l1_loss.__code__:
                return {"weight": frame.f_locals.get("weight")}
            frame = frame.f_back
    return {}


@contextmanager
def modes_off() -> Iterator[list[TorchDispatchMode]]:
    """Inside, nothing is watched, silenced or guarded. It yields the dispatch modes, the outermost first."""
    with _disable_current_modes() as modes, function_modes_off():
        yield modes[::-1]


@contextmanager
def modes_on(modes: list[TorchDispatchMode]) -> Iterator[None]:
    """Undoes `modes_off` for a while."""
    with torch._C._EnableTorchFunction(), ExitStack() as stack:
        for mode in modes:
            stack.enter_context(mode)
        yield


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(getattr(optimizer, "_optimizer_step_pre_hooks", None))


def gradient_hooks(tensor: Tensor) -> tuple[list[Any], list[Any]]:
    """Those of `register_hook`, and those of `register_post_accumulate_grad_hook`."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return list((before or {}).values()), list((after or {}).values())


def hook_tables(tensor: Tensor) -> list[dict[int, Any]]:
    """Where autograd looks for the same hooks, if there are any."""
    return [table for table in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if table]
