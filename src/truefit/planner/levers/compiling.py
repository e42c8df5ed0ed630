"""Whether whole batches are to run compiled."""

import time
from dataclasses import replace
from functools import partial

import torch

from truefit.core import rounding, tf32, torch_private
from truefit.core.devices import PRECISIONS, synchronize
from truefit.core.state import weights_guarded
from truefit.engine.microbatch.self_check import Sketches, errors_between, sketches_of
from truefit.engine.runner import Runner, retry
from truefit.memory import gauge, heap
from truefit.planner.choice import Option
from truefit.planner.levers.bench import Bench
from truefit.planner.probes import trial

_SHORTEST_RUN_SECONDS = 1200  # a tenth of which is what compiling may well take
_FEWEST_STEPS = 100
_COMPILER_BYTES = 1.5e9  # its own modules, and the C++ compilers that it starts
_WORTH_COMPILING = 1.07
_SECONDS_FOR_A_TIMING, _FEWEST_PASSES = 0.2, 2


def compiled(bench: Bench, best: Option) -> Option | None:
    if not (_is_long(bench, best) and _is_static(bench, best) and _has_the_means(bench, best)):
        return None
    plan, runner = replace(best.plan, compile=True), bench.runner
    try:
        with heap.set_to(runner.device, plan.heap):
            eager, fast = runner.twin(best.plan), runner.twin(plan)
            with weights_guarded(runner.task.model) as written:
                expected = _gradients(eager, bench)
                if written:  # what is guarded is not compiled
                    return None
            started = time.perf_counter()
            found = _gradients(fast, bench)
            price = time.perf_counter() - started
            # Code that is compiled anew as the run goes on would make its bits depend on where it was resumed.
            with torch.compiler.set_stance("fail_on_recompile"):
                times = [_seconds(each, bench) for each in (eager, fast) * 2]
    except Exception:  # the code has run without the compiler, so that is the cause
        return None
    dtypes = [parameter.dtype for parameter in runner.gradients.parameters.values()]
    dtypes += [PRECISIONS[plan.precision]] if plan.precision else []
    coarse = tf32.may_run(runner.device, runner.task.model.modules())
    allowed = rounding.tolerance(rounding.coarsest_epsilon(dtypes, tf32=coarse))
    without, with_it = min(times[::2]), min(times[1::2])
    repays = without > _WORTH_COMPILING * with_it and (without - with_it) * bench.steps > price
    if not (repays and max(errors_between(expected, found).values()) <= allowed):
        return None
    bench.forecast.take_stock(sum(bench.batch.sizes))
    return bench.faster(best, plan, without / with_it) if bench.forecast.fits(plan) else None


def _is_long(bench: Bench, best: Option) -> bool:
    return bench.steps >= _FEWEST_STEPS and bench.steps * best.seconds >= _SHORTEST_RUN_SECONDS


def _is_static(bench: Bench, best: Option) -> bool:
    """Micro-batches are watched, and so not compiled. A module's own step may read the step's number."""
    whole = not bench.batch.is_split_by(best.plan)
    return whole and bench.forecast.rows_are_alike and bench.runner.task.recipe is None


def _has_the_means(bench: Bench, best: Option) -> bool:
    if bench.runner.device.type != "cpu":
        return gauge.free(torch.device("cpu")) > _COMPILER_BYTES
    room = best.footprint is not None and best.footprint.bound + _COMPILER_BYTES <= bench.forecast.budget
    return room and torch_private.has_cpp_compiler()


def _gradients(runner: Runner, bench: Bench) -> Sketches:
    """Of the whole batch. Compiled code draws the same random numbers, so they stay on."""
    with trial(runner):
        logs = retry(partial(runner.backward, bench.batch))
        return sketches_of(logs.get("loss"), runner.gradients, runner.mesh)


def _seconds(runner: Runner, bench: Bench) -> float:
    """The passes follow each other with no state put back, as those of a run do."""
    times: list[float] = []
    runner.steps = 2  # the next is no update at which it checks itself
    runner.begin()
    with trial(runner):
        while len(times) < _FEWEST_PASSES or sum(times) < _SECONDS_FOR_A_TIMING:
            start = time.perf_counter()
            retry(partial(runner.backward, bench.batch))
            synchronize(runner.device)
            times.append(time.perf_counter() - start)
    return min(times)
