"""Scoring a Job, training it, exporting it and saying how it went."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from truefit.checkpoint.folder import RunFolder
from truefit.checkpoint.store import Store
from truefit.core import randomness
from truefit.core.arguments import counted
from truefit.core.devices import resolve_device
from truefit.core.errors import BudgetError, TruefitError
from truefit.core.plan import Plan
from truefit.memory import heap
from truefit.planner.search import find_plan
from truefit.recipes.finetune import answers
from truefit.recipes.finetune.dry_run import dry_run
from truefit.recipes.finetune.export import ADAPTER, MODEL, export
from truefit.recipes.finetune.identity import identity_of
from truefit.recipes.finetune.inference import inferring, left_in_files
from truefit.recipes.finetune.job import KEPT_CHECKPOINTS, Job, task_of, updates_of, with_defaults
from truefit.recipes.finetune.loggers import WeightsAndBiases, loggers_of
from truefit.recipes.finetune.lora import add_lora
from truefit.recipes.finetune.precision import bf16_advice
from truefit.recipes.finetune.preferences import without_dropout
from truefit.recipes.finetune.pretrained import quietly
from truefit.recipes.finetune.read_context import ReadContext
from truefit.recipes.finetune.record import Finetuned, earlier_scores, read_record, write_record, write_skipped
from truefit.recipes.finetune.settings import Settings
from truefit.recipes.finetune.wording import cause_of, listed, say, shown
from truefit.task import Task
from truefit.training.progress import phase
from truefit.training.run import Callback, Run
from truefit.training.trainer import Trainer

_SAVES_IN_A_RUN, _LEAST_BETWEEN_SAVES, _MOST_BETWEEN_SAVES = 20, 5, 200
_WORTH_SAYING = 0.1  # of what training has changed the loss by
_QUICKER_THAN_PLANNING = 200  # pairs to score


def run(prepare: Callable[[], Job], settings: Settings, context: ReadContext) -> Finetuned:
    resolve_device(settings.device)
    loggers = loggers_of(settings)
    with quietly(), randomness.aside():
        randomness.seed_all(settings.seed)
        with phase("Reading the data and the model"):
            job = prepare()
        settings, out = with_defaults(settings, job), settings.out
        if job.classes:
            say(f"{len(job.classes):,} classes: {listed(job.classes)}")
        say(f"{counted(len(job.train), 'sample')} for training, {len(job.validation):,} for validation.")
        identity = {} if settings.dry_run else identity_of(job, settings)
        if settings.lora:
            add_lora(job, settings)
        if job.preferences:
            without_dropout(job.model)
        with _without_cache(job.model), _remedies_named(settings):
            if settings.dry_run:
                return Finetuned(smallest_budget=dry_run(job, settings, context))
            record = _Record(job, settings, context, identity)
            after, plan = _train(record, loggers)
        with Store(out).locked(), heap.set_to(randomness.CPU, "lean"):
            buffers = {name: buffer.clone() for name, buffer in job.model.named_buffers()}
            with phase("Writing the model"):
                narrowed = export(job, settings, offloaded="weights" in plan.offload)
            record.write(after)
        if narrowed:
            _score_the_export(job, settings, buffers, record.before["loss"], after["loss"])
    model, adapter = None if settings.adapter_only else out / MODEL, out / ADAPTER if settings.lora else None
    print(_table(record.before, after))
    if record.answers:
        print(answers.describe(record.answers))
    for name, folder in (("Model", model), ("Adapter", adapter)):
        if folder:
            print(f"{name}: {shown(folder)}")
    if model is None and (out / MODEL).exists():
        say(f"{shown(out / MODEL)} is from an earlier start, and was left as it is.")
    return Finetuned(model, adapter, record.before, after, record.answers)


@dataclass
class _Record(Callback):
    """What is found out before training. It is written once the Trainer has locked the folder."""

    job: Job
    settings: Settings
    context: ReadContext
    identity: dict[str, Any]

    def __post_init__(self) -> None:
        self.before: dict[str, float] = {}
        self.answers: list[answers.Answer] = []
        self.exported: Any = read_record(self.settings.out).get("adapter_only")

    @property
    def start(self) -> str:
        return f"{self.identity['data']} {self.identity['weights']}"

    def on_start(self, run: Run) -> None:
        self.write()
        write_skipped(self.settings.out, self.context.faults)
        if self.job.preferences:
            self.job.preferences.save_reference(self.settings.out, self.start)

    def write(self, after: dict[str, float] | None = None) -> None:
        job, settings = self.job, self.settings
        about: dict[str, Any] = {"model": settings.model, "source": job.source, "classes": job.classes}
        about |= {"identity": self.identity, "revision": job.revision, "chat": job.is_chat, "answers": self.answers}
        about["began"] = job.began
        about["adapter_only"] = settings.adapter_only if after else bool(self.exported)
        write_record(settings.out, about, before=self.before, **({"after": after} if after else {}))


def _train(record: _Record, loggers: list[Callback]) -> tuple[dict[str, float], Plan]:
    """The scores afterwards, and the last plan."""
    job, settings, out = record.job, record.settings, record.settings.out
    task = task_of(job, settings)
    updates = updates_of(task, settings)
    every = min(max(updates // _SAVES_IN_A_RUN, _LEAST_BETWEEN_SAVES), _MOST_BETWEEN_SAVES)
    is_resumed = bool(RunFolder(out).steps())
    if is_resumed:
        record.before = earlier_scores(out, record.identity)
    if job.preferences and not job.preferences.load_reference(out, record.start):
        if len(job.train) > _QUICKER_THAN_PLANNING:  # a refusal is not to wait for the reference
            _plan(task, settings, 1)
        with inferring(job.model, settings, job.longest) as device:
            job.preferences.compute_reference(job.model, device)
    if not is_resumed:
        record.before = _score(task, settings) | _ranking(job, settings)
    prompts = _answer_before(record)
    device = resolve_device(settings.device)
    if device.type != "cpu" and not settings.precision and (advice := bf16_advice(job.model, device)):
        say(advice)

    plan = _plan(task, settings, updates) if settings.precision else None
    trainer = Trainer(
        max_epochs=settings.epochs,
        max_steps=settings.steps,
        run_dir=out,
        checkpoint_every=settings.checkpoint_every or every,
        keep_last=KEPT_CHECKPOINTS,
        keep_best=0,
        validate_every=settings.validate_every,
        callbacks=[record, *loggers],
        **_where(settings),
    )
    with ExitStack() as stack:
        for logger in (logger for logger in loggers if isinstance(logger, WeightsAndBiases)):
            stack.callback(logger.close)  # the Trainer closes only its own
        done = trainer.fit(task, plan)
    scores, plan = done.metrics, done.plan
    del trainer, done
    heap.release(device, collect=True)  # the optimizer's state makes room for the answers and the export
    for answer, text in zip(record.answers, _answers(job, settings, prompts), strict=False):
        answer["after"] = text
    return scores | _ranking(job, settings), plan


def _score_the_export(job: Job, settings: Settings, buffers: dict[str, Tensor], before: float, after: float) -> None:
    """An update that is smaller than a 16-bit weight's last digit is rounded away."""
    job.model.float()
    for name, buffer in job.model.named_buffers():
        if buffer.is_floating_point() and name in buffers:  # such as a table of positions, which is not exported
            buffer.copy_(buffers[name])
    with _without_cache(job.model), phase("Scoring the export"):
        found = Trainer(**_where(settings), progress=False).evaluate(task_of(job, settings))["loss"]
    if found - after > _WORTH_SAYING * abs(before - after):
        say(
            f"Rounding has undone some of the training: the export's loss is {found:.4f}, not {after:.4f}. Run the "
            "same command with --export-dtype float32 to keep all of it."
        )


def _where(settings: Settings) -> dict[str, Any]:
    return {"memory": settings.memory, "device": settings.device, "offload_dir": settings.offload_dir}


def _plan(task: Task, settings: Settings, steps: int) -> Plan:
    with left_in_files(task.model, settings), phase("Planning"):
        return find_plan(task, settings.memory, steps=steps, precision=settings.precision, device=settings.device)


def _score(task: Task, settings: Settings) -> dict[str, float]:
    say("Scoring the model before training.")
    try:
        with left_in_files(task.model, settings):
            return Trainer(**_where(settings)).evaluate(task)
    except BudgetError as error:
        refusal = error.with_traceback(None)
    _plan(task, settings, 1)  # its error names the budget that training needs, which is the larger
    raise refusal


def _ranking(job: Job, settings: Settings) -> dict[str, float]:
    if not job.preferences:
        return {}
    with inferring(job.model, settings, job.longest) as device:
        return {"accuracy": job.preferences.accuracy(job.model, device)}


def _answer_before(record: _Record) -> list[list[int]]:
    """Returns the prompts. Until the Trainer resumes, the model is as it was before training."""
    job = record.job
    if job.speaker is None:
        return []
    found = answers.held_out_prompts(job.validation, getattr(record.settings, "answers", 0))
    decode, prompts = job.preprocessor.decode, [prompt for prompt, _ in found]
    record.answers = [
        {"prompt": decode(prompt), "expected": decode(expected), "before": text}
        for (prompt, expected), text in zip(found, _answers(job, record.settings, prompts), strict=False)
    ]
    return prompts[: len(record.answers)]


def _answers(job: Job, settings: Settings, prompts: list[list[int]]) -> list[str]:
    if not prompts or job.speaker is None:
        return []
    with (
        inferring(job.model, settings, max(map(len, prompts)) + answers.LONGEST_ANSWER) as device,
        phase("Generating answers"),
    ):
        try:
            return job.speaker.answers(prompts, device)
        except TruefitError:
            raise
        except Exception as error:  # a model that trains is not held up because its own code cannot generate
            say(f"No answers can be shown: {cause_of(error)}.")
            return []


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


def _table(before: Mapping[str, float], after: Mapping[str, float]) -> str:
    rows = [("validation", "before", "after"), ("loss", *(f"{scores['loss']:.4f}" for scores in (before, after)))]
    if "accuracy" in after:
        rows.append(("accuracy", *(f"{scores['accuracy']:.1%}" for scores in (before, after))))
    else:
        rows.append(("perplexity", *(f"{math.exp(min(scores['loss'], 50)):.2f}" for scores in (before, after))))
    return "\n".join(f"{name:<10}  {first:>9}  {second:>9}" for name, first, second in rows)
