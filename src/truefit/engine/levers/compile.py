"""Whole batches run through `torch.compile`, with no module wrapped for longer than one pass."""

import functools
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from truefit.core import torch_private
from truefit.core.errors import LeverFailed
from truefit.core.structure import callable_parts, find_blocks, forward_replaced
from truefit.engine.levers.bench import WORTH_A_CHANGE, Bench, Option
from truefit.engine.levers.lever import Lever
from truefit.memory import gauge

# By default the compiler draws from a generator of its own, which would give other dropout masks than a plain loop.
_OPTIONS: dict[str, Any] = {"fallback_random": True}
_SHORTEST_RUN_SECONDS = 1200  # a tenth of which is what compiling may well take
_FEWEST_STEPS = 100
_COMPILER_BYTES = 1.5e9  # its own modules, and the C++ compilers that it starts


class Compile(Lever):
    name = "compile"
    needs_one_process = fails_in_any_way = True
    probed = False

    def prepare(self) -> None:
        model = self.task.model
        if self.plan.recompute or self.plan.chunked_loss:  # neither a block's record nor unmade logits can be traced
            modules = list(find_blocks(model).values())
        else:  # a step may call the model's parts and never its forward
            parts = [part for child in model.children() for part in callable_parts(child)] if self.task.step else []
            modules = [model, *parts]
        self._compiler = Compiler(modules, self.device)

    def whole_batch_pass(self) -> AbstractContextManager[None]:
        return self._compiler.applied()

    @classmethod
    def propose(cls, bench: Bench, best: Option) -> Option | None:
        is_long = bench.steps >= _FEWEST_STEPS and bench.steps * best.seconds >= _SHORTEST_RUN_SECONDS
        # Micro-batches are watched, and so not compiled. A module's own step may read the step's number.
        is_static = bench.forecast.rows_are_alike and bench.task.recipe is None
        if not (is_long and is_static and not bench.batch.is_split_by(best.plan) and _has_the_means(bench, best)):
            return None
        if (times := bench.time_updates(best.plan, plan := cls.switched(best.plan))) is None:
            return None
        without, with_it, first = times
        if without <= WORTH_A_CHANGE * with_it or (without - with_it) * bench.steps <= first:
            return None
        bench.forecast.take_stock(sum(bench.batch.sizes))  # the compiler stays in memory
        return bench.faster(best, plan, without / with_it) if bench.forecast.fits(plan) else None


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

    def applied(self) -> AbstractContextManager[None]:
        """The backward pass belongs inside too: it is compiled when it first runs."""
        # Code that the compiler first meets under a dispatch mode is never compiled afterwards.
        return self._applied() if self._entries and not torch_private.in_dispatch_mode() else nullcontext()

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


def _has_the_means(bench: Bench, best: Option) -> bool:
    if bench.device.type != "cpu":
        return gauge.free(torch.device("cpu")) > _COMPILER_BYTES
    room = best.footprint is not None and best.footprint.bound + _COMPILER_BYTES <= bench.forecast.budget
    return room and torch_private.has_cpp_compiler()


def _call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _new_entry() -> Callable[..., Any]:
    """torch keeps a few compiled versions for each code object and then runs eagerly, so no two modules share one."""
    return types.FunctionType(_call.__code__.replace(), globals())
