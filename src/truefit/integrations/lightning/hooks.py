"""Which methods a module really defines, and which of them truefit would not call."""

import inspect
from collections.abc import Callable
from typing import Any

from truefit.core.errors import ConfigError, warn

# Lightning's base classes define every hook, as a placeholder.
_BASE_CLASSES = ("lightning.pytorch.core.", "pytorch_lightning.core.", "torch.nn.")
_IN_THE_STEP = "Do that in training_step and validation_step, or in the loader's collate_fn."
_REFUSED = {
    "backward": "Return the loss from training_step, and truefit goes backwards from it.",
    "optimizer_step": "Put a warm-up in a scheduler, and anything else in the optimizer's own step().",
    "optimizer_zero_grad": "Remove it: gradients are cleared before each update.",
    "configure_gradient_clipping": "Use Task.of(module, clip_norm=...).",
    "lr_scheduler_step": "Use a scheduler whose step() needs no argument.",
    "training_step_end": "Return the final loss from training_step.",
    "configure_sharded_model": "Build the layers in __init__, setup or configure_model.",
    "transfer_batch_to_device": "Give the batch a .to(device) method, or make it of tensors, lists and mappings.",
    "on_before_batch_transfer": _IN_THE_STEP,
    "on_after_batch_transfer": _IN_THE_STEP,
}
_CALLED = ("on_validation_epoch_start", "on_validation_epoch_end")
_IGNORED = (
    *("on_fit_", "on_train_", "on_validation_", "on_epoch_", "on_batch_", "on_before_", "on_after_", "on_exception"),
    *("on_save_checkpoint", "on_load_checkpoint", "configure_callbacks", "teardown"),
    *("training_epoch_end", "validation_epoch_end", "validation_step_end"),
)


def defines(owner: Any, name: str) -> bool:
    if name not in getattr(owner, "__dict__", ()):
        home = next((kind for kind in type(owner).__mro__ if name in vars(kind)), None)
        if home is None or home.__module__.startswith(_BASE_CLASSES):
            return False
    return callable(getattr(owner, name, None))


def takes(method: Callable[..., Any], *arguments: Any) -> bool:
    try:
        inspect.signature(method).bind(*arguments)
    except TypeError:
        return False
    return True


def check_hooks(module: Any, datamodule: Any) -> None:
    """Refuses the hooks that take the place of a part of the update, and warns of the others that are not called."""
    if not getattr(module, "automatic_optimization", True):
        raise ConfigError(
            f"{type(module).__name__} uses manual optimization (automatic_optimization=False), and truefit makes each "
            "update itself. Return the loss from training_step, with one optimizer."
        )
    ignored = []
    for owner in (module, datamodule):
        for name, way_out in _REFUSED.items():
            if defines(owner, name):
                raise ConfigError(f"truefit does not call {type(owner).__name__}.{name}, which would matter. {way_out}")
        names = [name for name in dir(owner) if name.startswith(_IGNORED) and name not in _CALLED]
        names += ["state_dict", "load_state_dict"] if owner is datamodule else []
        ignored += [f"{type(owner).__name__}.{name}" for name in names if defines(owner, name)]
    if ignored:
        warn(f"truefit never calls {', '.join(ignored)}. Move what must run into a truefit.Callback.")
