"""What a model's adapters are, what trains, and what would."""

from torch import nn

from truefit.adapters.building import is_wrapped_by_peft
from truefit.adapters.low_rank import LowRank, weight_name
from truefit.adapters.operations import names_in, sites_of
from truefit.adapters.site import sites
from truefit.adapters.specs import LoRA
from truefit.adapters.stand_ins import own_tensors
from truefit.adapters.targets import lora_targets
from truefit.core.absent import Offloaded, is_absent
from truefit.core.errors import AdapterError


def summary(model: nn.Module) -> str:
    """A table with a row for each adapter, and a line on how much of the model trains."""
    rows = [("adapter", "kind", "state", "modules", "parameters"), *(_row(model, name) for name in names_in(model))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if rows[1:] else []
    total = sum(p.numel() for p in model.parameters())
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    return "\n".join([*lines, f"{trained:,} of {total:,} parameters train ({trained / (total or 1):.2%})."])


def has_adapters(model: nn.Module) -> bool:
    """Whether it has any of ours, enabled or not, or of PEFT's."""
    return bool(sites(model)) or is_wrapped_by_peft(model)


def base_can_be_rebuilt(model: nn.Module) -> bool:
    """Whether a fingerprint of the frozen weights is enough for a checkpoint.

    PEFT keeps the original of a module that it trains in full among them, and a new head is random at each start.
    """
    return has_adapters(model) and not any(hasattr(module, "original_module") for module in model.modules())


def without_gradient(model: nn.Module) -> list[str]:
    """The paths of the modules whose LoRA trains, and was not reached by the last backward pass."""
    return [
        path
        for path, site in sites(model).items()
        for part in site.layer.values()
        if isinstance(part, LowRank)
        and (here := [p for p in part.parameters() if not is_absent(p)])
        and all(p.requires_grad and p.grad is None for p in here)
    ]


def lora_parameters(model: nn.Module, rank: int = 8) -> int:
    """How many parameters `LoRA(rank)` would train: 0 if it could not be added. The model is not changed."""
    spec = LoRA(rank)
    try:
        hosts = lora_targets(model, spec, strict=True).values()
    except AdapterError:
        return 0
    weights = [own_tensors(host).get(weight_name(host)) for host in hosts]
    plain = [w for w in weights if (type(w) is nn.Parameter or isinstance(w, Offloaded)) and w.is_floating_point()]
    if len(plain) < len(weights) or is_wrapped_by_peft(model):
        return 0
    return sum(rank * sum(weight.shape) for weight in plain)


def _row(model: nn.Module, name: str) -> tuple[str, ...]:
    own = list(sites_of(model, name).values())
    entries = [site.entries[name] for site in own]
    kind = own[0].layer[name] if isinstance(entries[0].spec, dict) else entries[0].spec
    state = "merged" if any(e.merged for e in entries) else "enabled" if any(e.enabled for e in entries) else "disabled"
    parameters = {t for site in own for t in site.tensors_of(name).values() if isinstance(t, nn.Parameter)}
    return name, type(kind).__name__, state, str(len(own)), f"{sum(p.numel() for p in parameters):,}"
