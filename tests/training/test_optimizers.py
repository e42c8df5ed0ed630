"""Ready optimizers, several at once, and schedule-free ones."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from schedulefree import AdamWScheduleFree, AdamWScheduleFreeReference, RAdamScheduleFree, SGDScheduleFree
from torch.optim import SGD, AdamW, Muon
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LinearLR, ReduceLROnPlateau, StepLR
from torch.utils.data import default_collate

import truefit
from tests.distributed.layouts import REPLICAS, SHARDS, STAGES
from tests.support import assert_same_state, fit, make_task, mlp, points, traces_of
from truefit import Callback, CheckpointError, ConfigError, Plan, PlanError, Trainer, adapters
from truefit.core.optimizers import as_optimizer
from truefit.memory.optimizer import optimizer_memory, state_bytes

DATA, HELD_OUT = points(96), points(32, seed=2)


def task_of(model, optimizer, val_data=None, **options):
    return make_task(model, DATA, val_data, optimizer=optimizer, batch_size=32, **options)


def muon_and_adamw(parameters, second=AdamW):
    parameters = list(parameters)
    return [Muon([p for p in parameters if p.ndim == 2], lr=0.02), second([p for p in parameters if p.ndim != 2], 0.01)]


def loss_on(model, rows):
    inputs, targets = default_collate(rows)
    return F.cross_entropy(model(inputs), targets)


def plain(model, optimizers, schedulers=(), steps=6, clip_norm=None):
    for optimizer in optimizers:
        getattr(optimizer, "train", list)()
    for step in range(steps):
        model.zero_grad()
        loss_on(model, DATA[step % 3 * 32 :][:32]).backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        for each in (*optimizers, *schedulers):
            each.step()
    for optimizer in optimizers:
        getattr(optimizer, "eval", list)()
    return model


def one_each(optimizers):
    return [LinearLR(optimizers[0], 0.1), CosineAnnealingLR(optimizers[1], 9)]


# From the optimizers: what the Task is given, and what a plain loop steps.
SCHEDULERS = {
    "none": (lambda _: None, lambda _: []),
    "one function": (lambda _: lambda o: StepLR(o, 2, 0.5), lambda given: [StepLR(o, 2, 0.5) for o in given]),
    "a function that returns several": (lambda _: one_each, one_each),
    "ready": (one_each, one_each),
    "a function each": (
        lambda _: [None, lambda o: CosineAnnealingLR(o, 9)],
        lambda given: [CosineAnnealingLR(given[1], 9)],
    ),
}


def scheduled_task(form="ready", **options):
    optimizers = muon_and_adamw((model := mlp()).parameters())
    return task_of(model, optimizers, scheduler=SCHEDULERS[form][0](optimizers), clip_norm=0.1, **options)


def scheduled_answer(form="ready"):
    optimizers = muon_and_adamw((model := mlp()).parameters())
    return plain(model, optimizers, SCHEDULERS[form][1](optimizers), clip_norm=0.1)


def test_a_ready_optimizer_is_the_one_that_steps():
    model, expected = mlp(), mlp()
    optimizer = AdamW(model.parameters(), 0.01)
    assert fit(task_of(model, optimizer, scheduler=StepLR(optimizer, 2)), max_steps=6).optimizer is optimizer
    plain(expected, [other := AdamW(expected.parameters(), 0.01)], [StepLR(other, 2)])
    assert_same_state(model, expected)


@pytest.mark.parametrize("form", SCHEDULERS)
def test_muon_beside_adamw_matches_a_plain_loop_across_resumes(form, tmp_path):
    fit(scheduled_task(form), max_steps=2, run_dir=tmp_path)
    run = fit(scheduled_task(form), max_steps=6, run_dir=tmp_path)
    assert_same_state(run.model, scheduled_answer(form))


@pytest.mark.parametrize("form", ["ready", "one function"])
def test_the_same_objects_resume_in_one_process(form, tmp_path):
    task = scheduled_task(form)
    for steps in (3, 5, 6):
        fit(task, max_steps=steps, run_dir=tmp_path)
    assert_same_state(task.model, scheduled_answer(form))
    task.optimizer[1].param_groups[0]["lr"] = 0.5
    with pytest.raises(CheckpointError, match="optimizer's lr"):
        fit(task, max_steps=7, run_dir=tmp_path)


def test_a_function_may_return_several_and_fused_takes_those_that_have_a_kernel():
    run = fit(task_of(mlp(), muon_and_adamw), Plan(fused=True), max_steps=6)
    expected = mlp()
    plain(expected, muon_and_adamw(expected.parameters(), lambda *given: AdamW(*given, fused=True)))
    assert_same_state(run.model, expected)
    muon, adamw = run.optimizer
    assert "fused" not in muon.param_groups[0] and not adamw.param_groups[0]["fused"]


def test_a_plateau_beside_a_schedule_by_updates(tmp_path):
    def train(epochs):
        muon, adamw = muon_and_adamw((model := mlp()).parameters())
        schedulers = [StepLR(muon, 3, 0.5), ReduceLROnPlateau(adamw, factor=0.1, patience=0, threshold=0.99)]
        return fit(task_of(model, (muon, adamw), HELD_OUT, scheduler=schedulers), max_epochs=epochs, run_dir=tmp_path)

    train(1)
    assert [group["lr"] for group in train(3).optimizer.param_groups] == pytest.approx([0.02 / 8, 0.01 / 100])


def test_a_checkpoint_of_other_optimizers_is_refused(tmp_path):
    fit(task_of(mlp(), muon_and_adamw), run_dir=tmp_path)
    with pytest.raises(CheckpointError, match="number of optimizers is 2 in the checkpoint and 1 now"):
        fit(task_of(mlp(), AdamW), run_dir=tmp_path)


@pytest.mark.parametrize("build", [muon_and_adamw, AdamWScheduleFree, SGDScheduleFree])
def test_the_forecast_of_the_state(build):
    model = mlp(dtype=torch.float32)
    optimizer = as_optimizer(build(list(model.parameters())))
    expected = optimizer_memory(optimizer).state
    fit(make_task(model, points(32, dtype=torch.float32), optimizer=optimizer, batch_size=32))
    assert state_bytes(optimizer) == pytest.approx(expected, abs=16)  # Adam's four counts of steps


TRIALS = {
    "verify": lambda task: truefit.verify(task, Plan(micro_batch=16), device="cpu"),
    "find_plan": lambda task: truefit.find_plan(task, "100GB", device="cpu"),
    "lr_find": lambda task: Trainer(device="cpu", progress=False).tuner.lr_find(task, num_training=4),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("trial", TRIALS)
def test_trials_leave_ready_optimizers_and_schedulers_untouched(trial, used):
    def state():
        own = [(each.state_dict(), sorted(vars(each))) for each in (*optimizers, scheduler)]
        return repr(own), traces_of(model)

    optimizers = muon_and_adamw((model := mlp()).parameters(), AdamWScheduleFree)
    scheduler = LambdaLR(optimizers[0], lambda step: step / 4)
    task = task_of(model, optimizers, scheduler=scheduler)
    if used:
        fit(task)
    before = state()
    result = TRIALS[trial](task)
    assert state() == before
    assert trial != "verify" or (result.ok and result.moved)


def with_a_copy(model):
    return [muon_and_adamw(copy.deepcopy(model).parameters())[0], muon_and_adamw(model.parameters())[1]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda m: {"optimizer": [SGD(m.parameters()), AdamW([m[0].bias])]}, r"\[8\] is in optimizer 0 \(SGD\) and in"),
        (lambda m: {"optimizer": with_a_copy(m)}, "Muon holds none .* another copy"),
        (lambda m: {"optimizer": [SGD, AdamW]}, "not the class SGD"),
        (lambda m: {"optimizer": []}, "not an empty list"),
        (lambda m: {"optimizer": lambda _: None}, "not NoneType"),
        (lambda m: {"optimizer": [SGD(m[0].parameters()), torch.optim.LBFGS(m[1].parameters())]}, "LBFGS .* closure"),
        (lambda m: {"scheduler": StepLR(SGD(m.parameters()), 1)}, "was not given the optimizer"),
        (lambda m: {"optimizer": SGD(m.parameters()), "scheduler": StepLR(SGD(m.parameters()), 1)}, "not given the"),
        (lambda m: {"optimizer": muon_and_adamw, "scheduler": [LinearLR]}, "a list of 1 for Muon and AdamW"),
        (lambda m: {"scheduler": "cosine"}, "a function or a scheduler, not str"),
    ],
)
def test_mistakes_are_named(options, cause):
    with pytest.raises(ConfigError, match=cause):
        fit(make_task(model := mlp(), **options(model)))


def test_several_can_be_pickled():
    optimizer = fit(task_of(mlp(), muon_and_adamw)).optimizer
    assert repr(pickle.loads(pickle.dumps(optimizer)).state_dict()) == repr(optimizer.state_dict())


class WithModeOutsideItsState(AdamWScheduleFree):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.training = False

    def train(self):
        self._switch(True, super().train)

    def eval(self):
        self._switch(False, super().eval)

    def _switch(self, mode, move):
        for group in self.param_groups:
            group["train_mode"] = self.training
        move()
        self.training = mode


SCHEDULE_FREE = {
    "adamw": lambda p: [AdamWScheduleFree(p, 0.05)],
    "sgd": lambda p: [SGDScheduleFree(p, 0.5)],
    "radam": lambda p: [RAdamScheduleFree(p, 0.05, silent_sgd_phase=False)],
    "reference": lambda p: [AdamWScheduleFreeReference(p, 0.05)],
    "mode in an attribute": lambda p: [WithModeOutsideItsState(p)],
    "beside muon": lambda p: muon_and_adamw(p, AdamWScheduleFree),
}


def evaluated_after(steps, kind="adamw"):
    return plain(model := mlp(), SCHEDULE_FREE[kind](list(model.parameters())), steps=steps)


class Scores(Callback):
    def __init__(self):
        self.losses = {}

    def on_validation_end(self, run):
        self.losses[run.steps] = run.metrics["loss"]


@pytest.mark.parametrize("kind", SCHEDULE_FREE)
def test_schedule_free_weights_are_scored_and_kept_in_eval_mode(kind, tmp_path):
    def train(steps, **options):
        task = task_of(mlp(), SCHEDULE_FREE[kind], HELD_OUT)
        return fit(task, max_steps=steps, run_dir=tmp_path, callbacks=[scores], **options).model

    scores = Scores()
    train(2, checkpoint_every=1)
    train(5, validate_every=4)
    for _ in range(2):  # the second finds it finished
        assert_same_state(train(7), evaluated_after(7, kind))
    expected = {step: loss_on(evaluated_after(step, kind), HELD_OUT).item() for step in range(2, 8)}
    assert scores.losses == pytest.approx(expected, rel=1e-12)
    for which, step in [("last", 7), ("best", min(expected, key=expected.get))]:
        model = mlp(seed=5)
        assert truefit.load_weights(model, tmp_path, which) == step
        assert_same_state(model, evaluated_after(step, kind))


def test_a_ready_schedule_free_optimizer_goes_on_after_a_failure(tmp_path):
    class Failure(Callback):
        def on_update(self, run):
            if run.steps == 5:
                raise KeyError

    task = task_of(model := mlp(), SCHEDULE_FREE["adamw"](model.parameters()))
    with pytest.raises(KeyError):
        fit(task, max_steps=7, run_dir=tmp_path, checkpoint_every=2, callbacks=[Failure()])
    assert_same_state(model, evaluated_after(5))
    fit(task, max_steps=7, run_dir=tmp_path)
    assert_same_state(model, evaluated_after(7))


def test_an_adapter_saved_at_the_end_has_the_eval_weights(tmp_path):
    class Export(Callback):
        def on_end(self, run):
            adapters.save(run.model, tmp_path / "a", "a")

    def adapted():
        adapters.add(model := mlp(), "a", adapters.LoRA(rank=2, targets=["0"]))
        return model

    fit(task_of(adapted(), AdamWScheduleFree), max_steps=6, callbacks=[Export()])
    expected = adapted()
    plain(expected, [AdamWScheduleFree([p for p in expected.parameters() if p.requires_grad])])
    adapters.load(loaded := mlp(), tmp_path / "a")
    assert loss_on(loaded, HELD_OUT).item() == pytest.approx(loss_on(expected, HELD_OUT).item(), rel=1e-12)


def sgd_and_schedule_free(parameters):
    """Muon would round the last bits of a split batch's gradient to bfloat16."""
    matrices, others = ([p for p in parameters if (p.ndim == 2) == flag] for flag in (True, False))
    return [SGDScheduleFree(matrices, 0.5), SGD(others, 0.1, momentum=0.9)]


@pytest.mark.parametrize("plan", [STAGES, REPLICAS, SHARDS], ids=["stages", "replicas", "shards"])
def test_several_ranks(on_ranks, plan, tmp_path):
    def train(steps, folder):
        task = task_of(model := mlp(), sgd_and_schedule_free(list(model.parameters())), HELD_OUT)
        return fit(task, plan, max_steps=steps, run_dir=tmp_path / folder).model

    def all_runs():
        train(2, "stopped")
        return train(4, "stopped"), train(4, "straight")

    expected = plain(model := mlp(), sgd_and_schedule_free(list(model.parameters())), steps=4)
    for resumed, straight in on_ranks(plan, all_runs):
        assert_same_state(resumed, straight)
        assert_same_state(resumed, expected, 1e-12)
    truefit.load_weights(loaded := mlp(), tmp_path / "stopped")
    assert_same_state(loaded, straight)


def test_stages_refuse_a_member_that_looks_across_parameters(on_ranks):
    class Normalised(SGD):
        def step(self):
            torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1e-3)
            super().step()

    def train():
        with pytest.raises(PlanError, match="Normalised cannot be used with stages"):
            fit(task_of(mlp(), lambda parameters: muon_and_adamw(parameters, Normalised)), STAGES)

    on_ranks(STAGES, train)
