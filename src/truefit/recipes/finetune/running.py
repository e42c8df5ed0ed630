"""Scoring a Job, training it, exporting it and saying how it went."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash

from truefit.checkpoint.folder import RunFolder
from truefit.checkpoint.store import Store
from truefit.core import randomness
from truefit.core.arguments import counted
from truefit.core.devices import resolve_device
from truefit.core.errors import BudgetError
from truefit.memory import heap
from truefit.planner.search import find_plan
from truefit.recipes.finetune.export import ADAPTER, MODEL, export
from truefit.recipes.finetune.job import Job, task_of, with_defaults
from truefit.recipes.finetune.lora import add_lora
from truefit.recipes.finetune.pretrained import quietly
from truefit.recipes.finetune.read_context import ReadContext, Spool
from truefit.recipes.finetune.record import earlier_scores, write_record, write_skipped
from truefit.recipes.finetune.settings import Settings
from truefit.recipes.finetune.wording import listed, say, shown
from truefit.task import Task
from truefit.training.run import Callback, Run
from truefit.training.trainer import Trainer

_LEARNED = ("batch_size", "lr", "head_lr", "weight_decay", "seed", "lora", "lora_alpha", "lora_targets")
_PREPARED = ("val_share", "max_length", "image_size", "augment", "flip")
_SAVES_IN_A_RUN, _LEAST_BETWEEN_SAVES, _MOST_BETWEEN_SAVES = 20, 5, 200


def run(prepare: Callable[[], Job], settings: Settings, context: ReadContext) -> None:
    resolve_device(settings.device)
    with quietly(), randomness.aside():
        randomness.seed_all(settings.seed)
        job = prepare()
        settings = with_defaults(settings, job)
        if job.classes:
            say(f"{len(job.classes):,} classes: {listed(job.classes)}")
        say(f"{counted(len(job.train), 'sample')} for training, {len(job.validation):,} for validation.")
        about = {"model": settings.model, "classes": job.classes, "identity": _identity(job, settings)}
        if settings.lora:
            add_lora(job, settings)
        with _without_cache(job.model):
            before, after = _train(job, settings, about, context)
        heap.release(randomness.CPU, collect=True)  # the optimizer's state makes room for the export
        with Store(settings.out).locked():
            export(job, settings.out)
            write_record(settings.out, about, before=before, after=after)
    print(_table(before, after, with_perplexity=job.classes is None))
    print(f"Model: {shown(settings.out / MODEL)}")
    if settings.lora:
        print(f"Adapter: {shown(settings.out / ADAPTER)}")


def _train(
    job: Job, settings: Settings, about: dict[str, Any], context: ReadContext
) -> tuple[dict[str, float], dict[str, float]]:
    """The scores before and after."""
    out, task = settings.out, task_of(job, settings)
    updates = min(settings.steps or math.inf, (settings.epochs or math.inf) * len(task.train_data))
    every = min(max(int(updates) // _SAVES_IN_A_RUN, _LEAST_BETWEEN_SAVES), _MOST_BETWEEN_SAVES)
    where: dict[str, Any] = {"memory": settings.memory, "device": settings.device}
    with _remedies_named(settings):
        before = earlier_scores(out, about["identity"]) if RunFolder(out).steps() else _score(task, where)
        plan = (
            find_plan(task, steps=int(updates), precision=settings.precision, **where) if settings.precision else None
        )

        trainer = Trainer(
            max_epochs=settings.epochs,
            max_steps=settings.steps,
            run_dir=out,
            checkpoint_every=settings.checkpoint_every or every,
            keep_last=2,
            keep_best=0,
            callbacks=[_WriteRecord(out, about, before, context.faults)],
            **where,
        )
        return before, trainer.fit(task, plan).metrics


@dataclass
class _WriteRecord(Callback):
    """It waits until the Trainer has locked the folder."""

    out: Path
    about: dict[str, Any]
    before: dict[str, float]
    skipped: Spool

    def on_start(self, run: Run) -> None:
        write_record(self.out, self.about, before=self.before)
        write_skipped(self.out, self.skipped)


def _score(task: Task, where: dict[str, Any]) -> dict[str, float]:
    say("Scoring the model before training.")
    try:
        return Trainer(**where).evaluate(task)
    except BudgetError as error:
        refusal = error.with_traceback(None)
    find_plan(task, steps=1, **where)  # its error names the budget that training needs, which is the larger
    raise refusal


@contextmanager
def _remedies_named(settings: Settings) -> Iterator[None]:
    try:
        yield
    except BudgetError as error:
        size = "--image-size" if hasattr(settings, "image_size") else "--max-length"
        flags = f"a lower {size} or --batch-size" + ("" if settings.lora else ", or --lora 8")
        raise BudgetError(f"{error}\nWith this command: a higher --memory, {flags}.", error.needed) from None


@contextmanager
def _without_cache(model: Any) -> Iterator[None]:
    """Keys and values are kept for generating. The exported model is to have the setting that it came with."""
    configs = [m.config for m in model.modules() if getattr(getattr(m, "config", None), "use_cache", False)]
    for config in configs:
        config.use_cache = False
    try:
        yield
    finally:
        for config in configs:
            config.use_cache = True


def _identity(job: Job, settings: Settings) -> dict[str, Any]:
    """By contents, so that the files may move. A new head is left out: its draws may differ between machines."""
    data, weights = xxhash.xxh3_128(job.digest.encode()), xxhash.xxh3_128()
    data.update(ascii(job.classes).encode() + job.validation.indices.tobytes())
    for name, weight in job.model.named_parameters():
        if name.rpartition(".")[0] not in job.head:
            weights.update(weight.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    chosen = {key: getattr(settings, key) for key in (*_LEARNED, *_PREPARED) if hasattr(settings, key)}
    return {"data": data.hexdigest(), "weights": weights.hexdigest(), **chosen}


def _table(before: Mapping[str, float], after: Mapping[str, float], *, with_perplexity: bool) -> str:
    rows = [("validation", "before", "after"), ("loss", *(f"{scores['loss']:.4f}" for scores in (before, after)))]
    if with_perplexity:
        rows.append(("perplexity", *(f"{math.exp(min(scores['loss'], 50)):.2f}" for scores in (before, after))))
    else:
        rows.append(("accuracy", *(f"{scores['accuracy']:.1%}" for scores in (before, after))))
    return "\n".join(f"{name:<10}  {first:>9}  {second:>9}" for name, first, second in rows)
