"""Choosing where LoRA goes on a model of any family."""

from collections import Counter

from torch import nn

from truefit import adapters
from truefit.adapters.low_rank import CONVOLUTIONS, is_linear
from truefit.adapters.targets import matches
from truefit.core.errors import AdapterError, ConfigError
from truefit.recipes.finetune.backbone import HeadedBackbone
from truefit.recipes.finetune.job import Job
from truefit.recipes.finetune.settings import Settings
from truefit.recipes.finetune.wording import listed, say


def add_lora(job: Job, settings: Settings) -> None:
    assert settings.lora and settings.lora_alpha
    model, head = job.model, job.head
    if isinstance(model, HeadedBackbone):  # the adapter must load onto the backbone alone
        model, head = model.backbone, [path.removeprefix("backbone.") for path in head if path != "classifier"]
    unmergeable = _unmergeable(model)
    if refused := [path for path in unmergeable if matches(path, settings.lora_targets or ())]:
        raise ConfigError(f"lora_targets matches {listed(refused)}, where LoRA cannot be merged. Leave those out.")
    try:
        targets = settings.lora_targets or _usual_targets(model, unmergeable, head)
        spec = adapters.LoRA(settings.lora, settings.lora_alpha, targets, settings.lora_dropout, train=head)
        adapters.add(model, "default", spec)
    except AdapterError as error:
        raise ConfigError(f"--lora: {error} Set lora_targets in the file of --config, or train without LoRA.") from None
    say(f"LoRA: {adapters.summary(job.model).splitlines()[-1]}")


def _unmergeable(model: nn.Module) -> list[str]:
    """Layers with a tied weight, and convolutions with groups."""
    owners = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    return [
        path
        for path, module in model.named_modules()
        if owners[getattr(module, "weight", None)] > 1  # type: ignore[index]
        or (isinstance(module, CONVOLUTIONS) and module.groups > 1)
    ]


def _usual_targets(model: nn.Module, unmergeable: list[str], head: list[str]) -> list[str]:
    """The linear layers, and the convolutions too where those hold most of the weights."""
    spared = {model.get_submodule(path) for path in (*unmergeable, *head)}
    spared.add(model.get_output_embeddings())  # type: ignore[operator]
    # PEFT would pass over LoRA on these, whose weights are used without calling them.
    spared |= {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    layers = {path: module for path, module in model.named_modules() if module not in spared}
    linear = [path for path, module in layers.items() if is_linear(module)]
    convolutions = [path for path, module in layers.items() if isinstance(module, CONVOLUTIONS)]
    sizes = [sum(p.numel() for path in paths for p in layers[path].parameters()) for paths in (linear, convolutions)]
    return linear + convolutions if sizes[1] > sizes[0] else linear
