"""transformers' Trainer. The Engine runs its `compute_loss` in training, and its `prediction_step` in evaluation."""

import copy
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from truefit.attaching.attachment import Attachment, Job, settings_of
from truefit.attaching.libraries import refuse
from truefit.attaching.step import Forward, deferred
from truefit.core import tree
from truefit.core.outside import is_library, package_of
from truefit.core.structure import forward_replaced
from truefit.integrations.lightning.stand_in import lent
from truefit.offload.tensor import OffloadedTensor

_PLAIN_OR_DDP = "Use one process or DDP, or truefit.Trainer, which can shard a model."
_NOT_THE_STEPS = ("train_dataset", "eval_dataset", "model_wrapped", "optimizer", "lr_scheduler")


class TransformersAttachment(Attachment):
    def __init__(self, trainer: Any, *options: Any) -> None:
        super().__init__(trainer, *options)
        _refuse_unsupported(trainer)
        self._on_loss: Callable[..., Any] | None = None  # what takes the next call of `compute_loss`
        self._losses = 0
        self._override(trainer, "training_step", self._training_step)
        self._override(trainer, "compute_loss", self._compute_loss)
        self._override(trainer, "prediction_step", self._prediction_step)
        self._override(trainer, "_save", self._save)

    def _save(self, method: Callable[..., Any], output_dir: str | None = None, state_dict: Any = None) -> Any:
        """A plain module's weights go to safetensors, which reads their memory."""
        if state_dict is None and not hasattr(model := self._trainer.model, "save_pretrained"):
            state_dict = {
                name: t.loaded() if isinstance(t, OffloadedTensor) else t for name, t in model.state_dict().items()
            }
        return method(output_dir, state_dict=state_dict)

    def _training_step(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        losses = self._losses
        with lent(self, {"_on_loss": self._training_loss}):
            result = method(*args, **kwargs)
        if self._losses == losses:
            refuse(
                "a training_step that does not call self.compute_loss",
                "Move its forward pass and loss into compute_loss.",
            )
        return result

    def _compute_loss(self, method: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if (on_loss := self._on_loss) is None:
            return method(model, inputs, *args, **kwargs)
        self._losses += 1
        with lent(self, {"_on_loss": None}):
            return on_loss(method, model, inputs, *args, **kwargs)

    def _training_loss(self, method: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("return_outputs", args[0] if args else False):
            refuse("return_outputs=True in training_step", "Move what reads the outputs into compute_loss.")
        if not torch.is_grad_enabled():
            return self._evaluated(method, model, inputs, *args, **kwargs)
        ddp = ddp_in(model)
        called = ddp or self._trainer.model  # whether to compile it is the plan's choice
        job = self._training_job(lambda batch: method(called, batch, *args, **kwargs), inputs, ddp)
        job.functions = [method]
        if not _divides_itself(self._trainer, kwargs.get("num_items_in_batch")):
            job.scale /= self._trainer.current_gradient_accumulation_steps
        return through(ddp, lambda: self._run(job))

    def _prediction_step(self, method: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not tree.tensors(inputs):  # prompts, from which the trainer first generates its batch
            with lent(self, {"_on_loss": self._evaluated}):
                return method(model, inputs, *args, **kwargs)
        return self._evaluated(method, model, inputs, *args, **kwargs)

    def _evaluated(self, method: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        model = self._trainer.accelerator.unwrap_model(model, keep_torch_compile=False)
        # Whether it keeps or generates predictions changes what it needs.
        flags = (flag for flag in (*args, *kwargs.values()) if isinstance(flag, bool))
        kind = (*flags, getattr(self._trainer.args, "predict_with_generate", False))
        with lent(self, {"_on_loss": None}):
            return self._run(self._job(lambda batch: method(model, batch, *args, **kwargs), inputs, kind))

    def _training_job(self, forward: Forward, inputs: Any, ddp: DistributedDataParallel | None) -> Job:
        trainer, job = self._trainer, self._job(forward, inputs, None)
        accumulation, scaler = trainer.args.gradient_accumulation_steps, trainer.accelerator.scaler
        job.steps = (trainer.state.max_steps - trainer.state.global_step) * accumulation
        job.optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        job.scale, job.keeps_gradients = scaler.get_scale() if scaler else 1.0, accumulation > 1
        job.contexts.append(forward_replaced(ddp, ddp.module) if ddp else nullcontext())
        return job

    def _job(self, forward: Forward, inputs: Any, kind: Hashable) -> Job:
        trainer = self._trainer
        users = (trainer.data_collator, *trainer.callback_handler.callbacks)
        beside = [(each, ()) for each in users if hasattr(each, "__dict__") and not is_library(package_of(type(each)))]
        scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
        settings = settings_of(filter(None, [trainer.optimizer]), [scheduler])
        return Job(
            # `compute_loss` pops the labels, and adds keys.
            lambda batch: forward(copy.copy(batch) if isinstance(batch, Mapping) else batch),
            inputs,
            kind,
            {"model": trainer.model, **_other_models(trainer)},
            holders=[(trainer, _NOT_THE_STEPS), (trainer.state, ()), (trainer.control, ()), *beside, *settings],
            contexts=[lent(trainer, {"log": deferred(trainer.log)})],
        )


def ddp_in(model: nn.Module) -> DistributedDataParallel | None:
    return next((module for module in model.modules() if isinstance(module, DistributedDataParallel)), None)


def through(ddp: DistributedDataParallel | None, run: Callable[[], Tensor]) -> Tensor:
    """Runs the function as the forward pass of `ddp`, which syncs buffers before it and expects gradients after it."""
    if ddp is None:
        return run()
    vars(ddp)["module"] = _Inner(ddp, run)
    try:
        return ddp(0)
    finally:
        vars(ddp).pop("module", None)


class _Inner:
    """Stands for the module inside, so that no hook of that one is shown a call that is none of its own."""

    def __init__(self, ddp: DistributedDataParallel, run: Callable[[], Tensor]) -> None:
        self._ddp, self._module, self._run = ddp, ddp.module, run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, _: Any) -> Tensor:
        del vars(self._ddp)["module"]
        return self._run()


def _other_models(trainer: Any) -> dict[str, nn.Module]:
    """Such as a teacher, whose calls can then be split too. A wrapper of the model, or a part of it, is none."""
    own = set(trainer.model.modules())
    held = ((name, value) for name, value in vars(trainer).items() if isinstance(value, nn.Module))
    return {
        f"other_{name}": module
        for name, module in held
        if own.isdisjoint(module.modules()) and any(True for _ in module.parameters()) and ddp_in(module) is None
    }


def _divides_itself(trainer: Any, items: Any) -> bool:
    """Whether the loss is a share of all the accumulated batches' already, as `training_step` decides it."""
    if trainer.loss_is_scaled_for_ga is not None:
        return trainer.loss_is_scaled_for_ga
    return (trainer.model_accepts_loss_kwargs and items is not None) or trainer.compute_loss_func is not None


def _refuse_unsupported(trainer: Any) -> None:
    arguments, accelerator = trainer.args, trainer.accelerator
    kind = accelerator.distributed_type.value
    if trainer.is_deepspeed_enabled or arguments.deepspeed:
        refuse("DeepSpeed", _PLAIN_OR_DDP)
    if trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled or arguments.fsdp:
        refuse("FSDP", _PLAIN_OR_DDP)
    if kind != "NO" and not kind.startswith("MULTI_"):
        refuse(kind, _PLAIN_OR_DDP)
    if getattr(accelerator.parallelism_config, "non_data_parallel_size", 1) > 1 or trainer.get_tp_size() > 1:
        refuse("tensor, context or sequence parallelism", _PLAIN_OR_DDP)
    if trainer.is_model_parallel:
        refuse("a model that device_map spreads over devices", _PLAIN_OR_DDP)
    if arguments.n_gpu > 1:
        refuse("DataParallel", "Launch the script with torchrun, or show it one GPU with CUDA_VISIBLE_DEVICES.")
    if "lomo" in (name := str(getattr(arguments.optim, "value", arguments.optim))):
        refuse(f"optim={name!r}, which steps inside the backward pass", "Choose another optimizer.")
    if getattr(accelerator.ddp_handler, "static_graph", False) or getattr(arguments, "ddp_static_graph", False):
        refuse("DDP's static_graph", "Leave it off.")
