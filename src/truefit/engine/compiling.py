"""Running modules compiled, without wrapping them for longer than one pass."""

import functools
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from truefit.core import torch_private
from truefit.core.errors import LeverFailed, PlanError
from truefit.core.plan import Plan
from truefit.core.structure import callable_parts, find_blocks, forward_replaced
from truefit.task import Task

# By default the compiler draws from a generator of its own, which would give other dropout masks than a plain loop.
_OPTIONS: dict[str, Any] = {"fallback_random": True}


class Compiler:
    """Compiles the `forward` of some modules while it is `applied`. Outside that, they have no trace of it."""

    def __init__(self, modules: Iterable[nn.Module], device: torch.device) -> None:
        modules = list(modules)
        if modules and device.type == "cpu" and not torch_private.has_cpp_compiler():
            raise LeverFailed(
                "compile=True needs a C++ compiler on a CPU, and none was found. Install g++ or clang++, name one in "
                "the environment variable CXX, or leave compile out.",
                "compile",
            )
        self._entries = {module: torch.compile(_new_entry(), options=dict(_OPTIONS)) for module in modules}
        self._wrappers: dict[nn.Module, functools.partial[Any]] = {}

    def applied(self, wanted: bool = True) -> AbstractContextManager[None]:
        """The backward pass belongs inside too: it is compiled when it first runs."""
        # Code that the compiler first meets under a dispatch mode is never compiled afterwards.
        return self._applied() if wanted and self._entries and not torch_private.in_dispatch_mode() else nullcontext()

    @contextmanager
    def _applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch_private.faithful_compiler())
            for module, entry in self._entries.items():
                # A compiled model that calls a part is compiled anew whenever the part's wrapper is another object.
                if module not in self._wrappers or self._wrappers[module].args[0] != module.forward:
                    self._wrappers[module] = functools.partial(entry, module.forward)
                    functools.update_wrapper(self._wrappers[module], module.forward, (), ())
                stack.enter_context(forward_replaced(module, self._wrappers[module]))
            try:
                yield
            except torch_private.compiler_errors() as error:
                first, *rest = str(error).strip().splitlines() or [""]
                cause = " ".join([first, *rest[: first.endswith(":")]])
                raise LeverFailed(
                    f"torch.compile failed: {cause.rstrip('.')}. Leave compile out.", "compile"
                ) from error


def modules_to_compile(task: Task, plan: Plan) -> list[nn.Module]:
    if not plan.compile:
        return []
    if plan.processes > 1:
        raise PlanError("compile=True cannot be combined with stages or replicas. Leave compile out.")
    if plan.recompute or plan.chunked_loss:  # neither a block's record nor logits that are put off can be traced
        return list(find_blocks(task.model).values())
    # A step may call the model's parts and never its forward.
    parts = [part for child in task.model.children() for part in callable_parts(child)] if task.step else []
    return [task.model, *parts]


def _call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _new_entry() -> Callable[..., Any]:
    """torch keeps a few compiled versions for each code object and then runs eagerly, so no two modules share one."""
    return types.FunctionType(_call.__code__.replace(), globals())
