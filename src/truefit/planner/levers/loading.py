"""Whether training batches are to be loaded ahead."""

import itertools
import math
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from truefit.core.devices import synchronize
from truefit.core.plan import Plan
from truefit.core.state import weights_guarded
from truefit.data.digests import same_data
from truefit.data.forked import ForkedLoader
from truefit.data.source import Source
from truefit.memory import heap
from truefit.planner.choice import Option
from truefit.planner.levers.bench import Bench
from truefit.planner.probes import trial

_WORTH_LOADING_AHEAD = 1.15  # few rounds are timed, and busy cores make them uneven
_LEAST_LOAD_SECONDS = 0.001  # receiving a batch takes a good part of that
_LEAST_LOADING_SECONDS = 0.5  # in the whole run
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS_FOR_A_TIMING = 3, 30, 0.2
_STEPS_FOR_A_ROUND = 25  # each round computes two updates, and all of them are to take a tenth of the run


def loaded_ahead(bench: Bench, best: Option) -> Option | None:
    """It times updates beside a real fork, since only that shows what the cores have to spare.

    The data is read in the fork alone, so it leaves no trace there. Call it inside `untouched`.
    """
    source = next((source for source in bench.forecast.sources if source.can_load_ahead), None)
    if source is None or not source.load_seconds:
        return None
    load, affordable = statistics.median(source.load_seconds), bench.steps // _STEPS_FOR_A_ROUND
    noticeable = load >= max(_LEAST_LOAD_SECONDS, (_WORTH_LOADING_AHEAD - 1) * best.seconds)
    if not noticeable or load * bench.steps < _LEAST_LOADING_SECONDS or affordable < _FEWEST_ROUNDS:
        return None
    plan = replace(best.plan, prefetch=True)
    if not bench.forecast.fits(plan):
        return None
    rounds = min(max(round(_SECONDS_FOR_A_TIMING / (load + best.seconds)), _FEWEST_ROUNDS), _MOST_ROUNDS, affordable)
    try:
        gain = _gain(bench, plan, source, load, rounds)
    except Exception:  # the code has run without the lever, so the lever is the cause
        return None
    # An option's seconds leave loading out, so they stay as they are.
    return replace(best, plan=plan, footprint=bench.forecast.footprint(plan)) if gain > _WORTH_LOADING_AHEAD else None


def _gain(bench: Bench, plan: Plan, source: Source, load: float, rounds: int) -> float:
    """How many times as fast the whole run would be. 0 if the fork cannot be trusted with this data."""
    started = time.perf_counter()
    if (state := source.reader.fingerprint()) is None:
        return 0
    start = time.perf_counter() - started  # what each epoch takes to start its fork
    engine, micro_batches = bench.runner.twin(plan), bench.batch.micro_batches(plan)
    epoch = min(source.length() or bench.steps, bench.steps)

    def update() -> None:
        for micro_batch in micro_batches:
            engine.rehearse(micro_batch, watched=len(micro_batches) > 1, audit=False)
        engine.gradients.clear()
        synchronize(engine.device)

    def update_and_take() -> None:
        update()
        delivery = loader.take(pin=engine.device.type == "cuda")
        if delivery is None or state.has_moved():
            raise EOFError
        loads.append(delivery.seconds)

    with trial(engine), heap.set_to(engine.device, plan.heap):
        with weights_guarded(engine.task.model) as written:
            engine.rehearse(micro_batches[0], watched=len(micro_batches) > 1)
            if written:  # unguarded passes would leave a trace
                return 0
        engine.gradients.clear()
        heap.release(engine.device)
        started = time.perf_counter()
        jobs = itertools.chain.from_iterable(map(source.jobs, range(rounds + 2)))
        with closing(ForkedLoader(source.reader, jobs, state, bench.batch, load)) as loader:
            start += time.perf_counter() - started
            if (first := loader.take()) is None or not same_data(first.batch.data, bench.batch.data):
                return 0
            loads = [first.seconds]
            del first
            start += _seconds(update_and_take, 1)  # with the page faults that follow a fork
            ahead = _seconds(update_and_take, rounds)
        alone = _seconds(update, rounds)
    # So few rounds can live on what the fork had ready. A whole epoch goes no faster than the fork loads.
    load, ahead = min(load, *loads), max(ahead, statistics.mean(loads[1:]))
    # Each epoch's fork starts after one batch, and loads the next twice. Some more are loaded here as a check.
    extra = bench.steps / epoch * (start + 2 * load - min(ahead, start)) + math.log2(bench.steps) * load
    return (alone + load) / (ahead + extra / bench.steps)


def _seconds(work: Callable[[], None], rounds: int) -> float:
    """The mean, as the fastest round may have found its batch waiting."""
    started = time.perf_counter()
    for _ in range(rounds):
        work()
    return (time.perf_counter() - started) / rounds
