"""Choosing how a Task's batches are split: the first way that is shown to be exact, or a refusal."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch

from truefit.batches.batch import Batch
from truefit.core.errors import TruefitError, Unsplittable, warn
from truefit.core.failures import is_about_shapes, is_out_of_memory
from truefit.core.plan import Plan
from truefit.core.randomness import CPU, RandomState, Recorder
from truefit.core.state import Snapshot
from truefit.distributed.batch_norm import batch_norms
from truefit.distributed.mesh import Retry
from truefit.engine.gradients import Gradients
from truefit.engine.microbatch.accumulate import Accumulation, MeanOfLosses
from truefit.engine.microbatch.grad_cache import GradCache
from truefit.engine.microbatch.masks import Masks, Noise
from truefit.engine.microbatch.method import Method
from truefit.engine.microbatch.proof import Proof, check_at_size, prove, refuse_side_effects
from truefit.engine.microbatch.self_check import check
from truefit.engine.microbatch.shortcuts import Shortcuts
from truefit.engine.microbatch.split_calls import SplitCalls
from truefit.engine.microbatch.study import HOST_DRAWS, Room
from truefit.engine.microbatch.whole_counts import WholeCounts
from truefit.engine.objective import Objective
from truefit.engine.tracing.sites import CallLog, NewWrite, NumberChanges, first_new

_MOST_ROWS = 5
_FEWEST_FOR_UNEQUAL_PARTS = 3
_MOST_SAMPLES = 8
_OTHER_CALLS = ("recompute", "chunked_loss", "offload", "trim")  # fields of a Plan under which a pass may make them
_WAYS_OUT = "Leave micro_batch out and use recompute=True, or accept another update with exact=False."
_WAYS_OUT_OF_REPLICAS = "Use stages with no micro_batch and no replicas, or accept another update with exact=False."
_ON_A_MICRO_BATCH = (
    "truefit ran this code on a micro-batch of the batch, which may have a single row. If it works on the whole batch, "
    "look for squeeze() without a dim, and for sizes that are written out."
)


class Splitter:
    """Holds the method in use, checks it, and moves on to the next when it is refused.

    Attributes:
        checks: how many checks have passed.
        is_due: whether the next split batch is to have its gradients checked.
        unchecked: whether one was left out for lack of memory.
        calls: what takes over once every method has been refused.
        draws_alike: whether the last batch got the noise that it would have drawn whole.
    """

    def __init__(self, objective: Objective, plan: Plan, room: Room) -> None:
        self._objective, self._plan, self._room = objective, plan, room
        self._is_alone = plan.exact and plan.processes == 1
        self._numbers, self._recorder = NumberChanges(), Recorder()
        self._shortcuts = Shortcuts(is_open=self._is_alone and plan.micro_batch is not None)
        self._is_inherited = False
        self._start_over()

    def _start_over(self) -> None:
        objective, plan = self._objective, self._plan
        self.calls: SplitCalls | None = None
        self.draws_alike = True
        self._proof: Proof | None = None
        self._proof_is_fresh, self._compared_rows, self._why = False, 0, ""
        self._methods = _methods(objective, tolerant=False)
        self._inexact = (
            [] if plan.exact else [*_methods(objective, tolerant=True), MeanOfLosses(objective, tolerant=True)]
        )
        self.is_due, self.unchecked, self._single_checked = True, False, False
        self._restudied: int | None = None
        self._start = 0
        self._refusal: Unsplittable | None = None
        self._check_rows, self._uneven_checked = plan.check_rows, False
        self._ways_out = _WAYS_OUT if plan.replicas == 1 or plan.micro_batch else _WAYS_OUT_OF_REPLICAS
        self.checks = self._refusals = 0

    @property
    def method(self) -> Method:
        return self._methods[0]

    def for_a_check(
        self, batch: Batch, *, all_tokens: bool = False, all_blocks: bool = False
    ) -> AbstractContextManager[Batch]:
        return self._shortcuts.for_a_check(self._objective, batch, all_tokens=all_tokens, all_blocks=all_blocks)

    def gives_up_shortcuts(self, error: Exception) -> bool:
        """If they may be the cause."""
        may_be_the_cause = self._shortcuts.is_taken and not (isinstance(error, Retry) or is_out_of_memory(error))
        return may_be_the_cause and self._close_shortcuts()

    def _close_shortcuts(self) -> bool:
        """True if any had been taken. The checks are then due again, in full."""
        was_taken, self._shortcuts = self._shortcuts.is_taken, Shortcuts(is_open=False)
        if was_taken:
            self._proof, self.is_due, self._single_checked = None, True, False
            self.method.forget()
        return was_taken

    def inherit(self, other: "Splitter") -> None:
        """Takes what the planner has just shown of plain accumulation for the check that is due."""
        if self._refusals or other._refusals or other.is_due or other._proof is None or not self._is_alone:
            return
        mine, its = self._objective, other._objective
        if (mine.precision, mine.keeps_logs) != (its.precision, its.keeps_logs) or mine.precision == "fp16":
            return
        assert isinstance(self.method, Accumulation) and isinstance(other.method, Accumulation)
        self.method.growth, mine.has_custom_nodes = other.method.growth, its.has_custom_nodes
        self._proof, self._compared_rows = other._proof, other._compared_rows
        self._shortcuts, self._single_checked = other._shortcuts, other._single_checked
        differs = any(getattr(self._plan, name) != getattr(other._plan, name) for name in _OTHER_CALLS)
        self.is_due, self._is_inherited = differs and self._shortcuts.is_taken, True
        self.checks += not self.is_due

    @property
    def way(self) -> str:
        """How batches are split, and why no faster way is taken."""
        noise = "" if self.draws_alike else ", with other dropout masks and noise than a plain loop draws"
        way = self.method.way if self.calls is None else self.calls.name
        is_first = self.calls is None and self.method.way == Method.way
        return f"{way}{noise}{f', since {self._why}' if self._why and not is_first else ''}"

    def state_dict(self) -> dict[str, Any]:
        """What has been learned that changes the order of sums, and so the last bits of later updates."""
        count_first, keeps_logs = getattr(self.method, "count_first", False), self._objective.keeps_logs
        return {"refusals": self._refusals, "count_first": count_first, "keeps_logs": keeps_logs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._objective.keeps_logs = state.get("keeps_logs", True)
        while self._refusals < state["refusals"] and (self._methods[1:] or self._inexact or self._may_split_calls):
            self._move_on()
        if isinstance(self.method, Accumulation):
            self.method.count_first = state["count_first"]

    def begin(self, *, check: bool) -> None:
        """Starts on a new update or validation."""
        self.is_due |= check
        self._restudied, self._start, self._proof_is_fresh, self._is_inherited = None, 0, False, False
        self._shortcuts.look_at(self._objective.task.model, anew=check)
        if self.calls is not None:
            self.calls.begin(check=check)

    def prove_if_due(self, batch: Batch, size: int, gradients: Gradients | None) -> None:
        """Once, and again when a new line runs; on several ranks, at each check. Graphs are left to the Watch."""
        rows = min(batch.rows, rows_to_check(size, self._check_rows))
        mesh, model, training = self._objective.mesh, self._objective.task.model, gradients is not None
        if not self._plan.exact or rows < 2 or (self._proof is not None and (self._is_alone or not self.is_due)):
            return
        if not self._is_alone and any(module.training for module in batch_norms(model)):
            return  # replicas join its statistics, or else the Watch refuses it
        if (batch := mesh.whole(batch)).graph_sizes is not None:
            self._close_shortcuts()
            return
        try:
            self._proof = self._prove(batch, rows, training=training)
        except Exception as error:
            if rows <= size or not is_out_of_memory(error):
                raise
            self._check_rows = rows - 1
            raise Retry from None
        self._proof_is_fresh, self._compared_rows = True, 0
        self._objective.has_custom_nodes = self._proof.study.tracker.has_hooks

    def _prove(self, batch: Batch, rows: int, *, training: bool, all_blocks: bool = False) -> Proof:
        masks, together, shortcuts = training and self._gives_masks, not self._is_alone, self._shortcuts
        with shortcuts.for_a_check(self._objective, batch, all_blocks=all_blocks) as own:
            proof = prove(
                self.method, self._samples(own, rows), training=training, needs_masks=masks, together=together
            )
        shortcuts.sites |= proof.sites
        if any(site.file and not site.trusted for site in proof.sites) and self._close_shortcuts():
            return self._prove(batch, rows, training=training)
        if masks and proof.draws and shortcuts.blocks and not all_blocks:  # each block's draws must be listed
            return self._prove(batch, rows, training=training, all_blocks=True)
        return proof

    @contextmanager
    def accumulating(self, micro_batches: list[Batch], start: Snapshot) -> Iterator[None]:
        """For the real passes. They get the whole batch's noise, and must do nothing that the proof has not seen."""
        proof, method = self._proof, self.method
        calls = self._objective.calls = CallLog(proof.sites if proof is not None and self._is_alone else None)
        masks = None
        if proof is not None and proof.draws and self._gives_masks:
            masks = Masks(self._room.for_masks())
            method.noise = Noise(masks, proof.draws, [micro_batch.rows for micro_batch in micro_batches])
        try:
            with suppress(NewWrite), masks.on() if masks else nullcontext():  # its line is among the new ones below
                yield
        finally:
            method.noise = calls.known = None
        # Replicas seed the generator for each micro-batch, whether or not it is drawn from.
        draws_none = self._plan.replicas == self._plan.processes > 1 and proof is not None and proof.draws == []
        draws_anew = self._note_draws(masks.faithful if masks else draws_none or not start.random.torch_draws_since())
        if self._is_alone:
            refuse_side_effects(start, self._objective.mesh, together=False)
        if not self._is_alone or proof is None:
            return
        if self._recorder.capture(CPU).host_draws_since(start.random):
            raise Unsplittable(HOST_DRAWS)
        site = first_new(calls.sites, proof.sites) or self._shortcuts.unchecked(calls.sites)
        if site and self._proof_is_fresh:
            raise Unsplittable(f"{site} runs for some micro-batches, and not for the rows that were followed")
        if (
            self._numbers.call_for_a_check(calls, just_checked=self._proof_is_fresh or self._is_inherited)
            or site
            or (draws_anew and not self._proof_is_fresh)
        ):
            self._proof, self.is_due = None, True
            raise Retry

    @contextmanager
    def splitting_calls(self, rows: int, size: int) -> Iterator[SplitCalls]:
        assert self.calls is not None
        if torch.is_grad_enabled() and self.calls.saves_nothing():
            self.require_a_split_call()
        start = RandomState.capture(self._objective.device)
        with self.calls.applied(rows, size):
            yield self.calls
        masks = self.calls.masks
        are_alike = not start.torch_draws_since() or (self._gives_masks and (masks is None or masks.faithful))
        if self._note_draws(are_alike) and not self.is_due:
            self.begin(check=True)
            raise Retry
        self.checks += self.is_due
        self.is_due = False

    def _note_draws(self, are_alike: bool) -> bool:
        """True if they have just ceased to be the plain loop's, as when a dropout is switched on."""
        were_alike, self.draws_alike = self.draws_alike, are_alike
        return self._gives_masks and were_alike and not are_alike

    def require_a_split_call(self) -> None:
        """Refuses a plan that saves nothing."""
        assert self.calls is not None
        if self.calls.split:
            return
        cause, remedy = self._why or "no call of a module keeps its rows apart", ""
        if (name := self.calls.batch_norm()) is not None:
            kind = type(self._objective.task.model.get_submodule(name)).__name__
            cause = f"BatchNorm in {name!r} ({kind}) takes its statistics from all rows"
            remedy = "Put it in eval mode to freeze its statistics, or replace it with GroupNorm or LayerNorm."
        raise Unsplittable(cause, f"{remedy} {self._ways_out}".strip())

    def check_if_due(
        self, batch: Batch, micro_batches: list[Batch], gradients: Gradients | None, scale: float = 1.0
    ) -> None:
        self.prove_if_due(batch, micro_batches[0].rows, gradients)
        self._compare_if_due(batch, micro_batches, gradients, scale)
        if gradients is not None:
            self.compare_at_size(batch, micro_batches[0].rows)

    def compare_at_size(self, batch: Batch, size: int) -> None:
        if self._proof is not None and batch.rows > self._compared_rows:
            with self.for_a_check(whole := self._objective.mesh.whole(batch)) as own:
                size = size if own is whole else max(size, batch.rows // 2)  # short rows cost by the pass
                check_at_size(self.method, self._proof, own, size, self._room)
            self._compared_rows = batch.rows

    @property
    def _gives_masks(self) -> bool:
        return self._is_alone and self._objective.device.type == "cpu" and not self._plan.trim

    @property
    def _may_split_calls(self) -> bool:
        return self._is_alone and self.calls is None and self._check_rows != 1 and not self._plan.limits_graphs

    def _compare_if_due(
        self, batch: Batch, micro_batches: list[Batch], gradients: Gradients | None, scale: float
    ) -> None:
        # A micro-batch of one row is a case of its own, since squeeze() drops its first dimension.
        size, single = micro_batches[0].rows, any(micro_batch.rows == 1 for micro_batch in micro_batches)
        size = 1 if self._plan.limits_graphs else size  # graphs may be large, so the check takes the fewest
        uneven = batch.graph_sizes is not None and batch.graph_sizes.uneven
        self.is_due |= (single and not self._single_checked) or (uneven and not self._uneven_checked)
        if self.is_due:
            with self.for_a_check(self._objective.mesh.whole(batch)) as own:
                self._compare(own, size, gradients, scale, single=single)

    def _compare(self, batch: Batch, size: int, gradients: Gradients | None, scale: float, *, single: bool) -> None:
        graphs = batch.graph_sizes
        rows = min(batch.rows, rows_to_check(size, self._check_rows))
        cut = 1 if single else (rows - 1) // 2 or 1
        while rows > 1:
            try:
                unequal = graphs and batch.take(graphs.unequal_few(rows))
                shown = unequal and check(self.method, unequal, cut, gradients, scale, boosted=False)
                runs = (check(self.method, s, cut, gradients, scale) for s in self._samples(batch, rows))
                self.is_due = not (any(runs) or shown)
            except Exception as error:
                if rows > size and is_out_of_memory(error):
                    self._check_rows = rows = rows - 1
                    cut = 1
                elif is_about_shapes(error) and cut == 1 and not single and (self._check_rows or 4) >= 4:
                    rows, cut = 4, 2
                else:
                    raise
            else:
                self._single_checked |= single
                self._uneven_checked |= graphs is not None and graphs.uneven
                self.checks += not self.is_due and not self.method.tolerant
                return
        self.method.study(None)
        self.is_due, self._single_checked, self._uneven_checked = False, True, True
        if not self.unchecked and not self.method.tolerant:
            self.unchecked = True
            warn("The split is unchecked: two rows do not fit in memory together. Run verify on a larger machine.")

    def recover(self, error: Exception) -> None:
        """Prepares another attempt at what failed, or raises if there is none to make."""
        if isinstance(error, Retry) or self.gives_up_shortcuts(error):
            return
        if isinstance(error, Unsplittable) and self._is_at_the_last_way and self._gives_up_logs():
            return
        if self.calls is not None:
            raise error
        if not isinstance(error, Unsplittable):
            # A loss may be written for one size of batch, and gradient caching gives it that size.
            # And a step may use a count as a size, which that of the whole batch is not.
            curable = isinstance(self.method, WholeCounts) or any(isinstance(m, GradCache) for m in self._methods[1:])
            # With split calls the step gets the whole batch, so an error of its own shows there.
            is_new = self.is_due and self._may_split_calls and not isinstance(error, TruefitError)
            if not is_about_shapes(error) and (not is_new or is_out_of_memory(error)):
                raise error
            error = _on_fewer_rows(error) if self._may_split_calls else error
            if not curable and not self._may_split_calls:
                error.add_note(_ON_A_MICRO_BATCH)
                raise error
        elif error.row is not None and self._restudied is None and not self.is_due:
            # The rows studied so far may have been too alike to tell `len(y)` from a count of targets.
            self._restudied = self._start = error.row
            self.is_due = True
            return
        self.is_due, self._restudied = True, None
        if not (isinstance(self.method, WholeCounts) and self._refusal):  # the earlier cause says more
            self._refusal = Unsplittable(getattr(error, "cause", str(error)), getattr(error, "remedy", ""))
        self._why = self._why if self._why and len(self._methods) > 1 else self._refusal.cause
        if self._is_at_the_last_way:
            cause, remedy = self._refusal.cause, self._refusal.remedy
            if not self._inexact:
                raise Unsplittable(cause, f"{remedy} {self._ways_out}".strip()) from None
            warn(f"exact=False: the batch is split although {cause}. The update is not that of the whole batch.")
        self._move_on()

    @property
    def _is_at_the_last_way(self) -> bool:
        return len(self._methods) == 1 and not self._may_split_calls

    def _gives_up_logs(self) -> bool:
        """They may be all that stands in the way, and are no reason to refuse a run."""
        if not (self._objective.keeps_logs and any(self._objective.mesh.gather(self._objective.log_names))):
            return False
        self._objective.keeps_logs = False
        self._start_over()
        return True

    def go_to_split_calls(self) -> None:
        while self._may_split_calls:
            self._move_on()

    def _move_on(self) -> None:
        self._refusals, self._proof, self._shortcuts = self._refusals + 1, None, Shortcuts(is_open=False)
        if len(self._methods) == 1 and not self._inexact:
            rows = rows_to_check(self._plan.micro_batch or 1, self._check_rows)
            self.calls = SplitCalls(self._objective.task.model, self._plan, self._room, rows)
            self.calls.begin(check=True)
            return
        del self._methods[0]
        if not self._methods:
            self._methods, self._inexact = self._inexact, []

    def _samples(self, batch: Batch, rows: int) -> list[Batch]:
        """Runs of a few rows, from all over the batch. A later one is needed if the first has no target."""
        room = batch.rows - rows + 1
        first = min(self._start, room - 1)
        starts = [(first + offset) % room for offset in range(0, room, max(1, -(-room // _MOST_SAMPLES)))]
        if batch.graph_sizes is not None:
            return [batch.take(run) for run in batch.graph_sizes.for_check(starts, rows, self._plan)]
        return [batch.take(slice(start, start + rows)) for start in starts]


def _on_fewer_rows(error: Exception) -> Unsplittable:
    first_line = str(error).strip().partition("\n")[0]
    return Unsplittable(f"the step fails on a part of the batch ({type(error).__name__}: {first_line})")


def rows_to_check(size: int, most: int | None) -> int:
    """How many rows the check runs at once, under a plan's `micro_batch` and `check_rows`."""
    return min(max(size, _FEWEST_FOR_UNEQUAL_PARTS), _MOST_ROWS, most or _MOST_ROWS)


def _methods(objective: Objective, *, tolerant: bool) -> list[Method]:
    methods: list[Method] = [Accumulation(objective, tolerant=tolerant)]
    if objective.task.loss is not None:
        methods.append(GradCache(objective, tolerant=tolerant))
    elif objective.task.step is not None:
        methods.append(Accumulation(objective, tolerant=tolerant, trust_total=True))
        methods += [] if tolerant else [WholeCounts(objective)]
    return methods
