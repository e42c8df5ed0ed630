"""Saying why nothing fits, and what would help."""

import math

from torch import nn

from truefit.adapters.inventory import has_adapters, lora_parameters
from truefit.core.arguments import format_bytes
from truefit.core.errors import BudgetError, Unsplittable
from truefit.core.plan import Plan, describe
from truefit.memory.footprint import Footprint
from truefit.planner.forecast import Forecast

_HEADROOM = 1.02  # the runtime's share differs a little from one start to the next
_WORTH_NAMING = 0.1


def budget_error(
    model: nn.Module, forecast: Forecast, leanest: list[Plan], refusal: Unsplittable | None
) -> BudgetError:
    """`leanest` are the plans that may take the least memory."""
    lines = [f"No plan fits in {format_bytes(forecast.budget)}."]
    known = [(footprint, plan) for plan in leanest if (footprint := forecast.footprint_beyond_budget(plan))]
    if not known:
        lines.append("Even the leanest plan runs out of memory, at a size that could not be measured.")
        return BudgetError("\n".join([*lines, *_remedies(None, refusal)]))
    footprint, plan = min(known, key=lambda pair: pair[0].bound)
    needed = smallest_budget(footprint)
    lines[0] += f" The smallest budget that works is {format_bytes(needed)}, with {describe(plan)}:"
    return BudgetError(
        "\n".join([*lines, str(footprint), *_remedies(footprint, refusal), *_lora(model, forecast, plan, needed)]),
        needed,
    )


def over_budget(plan: Plan, footprint: Footprint | None, budget: int) -> BudgetError:
    """For a plan that the user gave."""
    way_out = "Leave the plan out, and truefit finds one that fits, or raise memory."
    if footprint is None:
        return BudgetError(f"{plan} does not fit in {format_bytes(budget)}. {way_out}")
    needed = smallest_budget(footprint)
    return BudgetError(
        f"{plan} needs a budget of {format_bytes(needed)}, and has {format_bytes(budget)}:\n{footprint}\n{way_out}",
        needed,
    )


def smallest_budget(footprint: Footprint) -> int:
    """Rounded up to a figure that `format_bytes` shows in full."""
    size = footprint.bound * _HEADROOM
    unit = 10**7 if size > 990e6 else 10**6
    return math.ceil(size / unit) * unit


def _lora(model: nn.Module, forecast: Forecast, plan: Plan, needed: int) -> list[str]:
    """With the activations of the whole model in training, which LoRA's are close to."""
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    if has_adapters(model) or not 0 < (size := lora_parameters(model)) < trained:
        return []
    footprint = forecast.footprint(plan, trained_share=size / trained)
    if footprint is None or smallest_budget(footprint) >= needed:
        return []
    return [
        f"- LoRA of rank 8 would train {size:,} of the {trained:,} parameters, in a budget of about "
        f'{format_bytes(smallest_budget(footprint))}: truefit.adapters.add(model, "name", truefit.adapters.LoRA())'
    ]


def _remedies(footprint: Footprint | None, refusal: Unsplittable | None) -> list[str]:
    remedies = []
    if refusal is not None:
        remedies.append(
            f"Smaller micro-batches, which are ruled out because {refusal.cause}. {refusal.remedy}".strip()
            + " With exact=False the batch is split anyway, and the update changes."
        )
    if footprint is None:
        return ["What would help:", *(f"- {remedy}" for remedy in (*remedies, "Shorter or smaller samples."))]
    large = _WORTH_NAMING * footprint.total
    if (learning := footprint.gradients + footprint.optimizer) > large:
        remedies.append(f"Freezing layers saves up to {format_bytes(learning)}.")
    if footprint.optimizer > max(large, footprint.gradients):
        remedies.append(f"An optimizer with no state, such as plain SGD, saves {format_bytes(footprint.optimizer)}.")
    if footprint.activations > large:
        remedies.append(f"Samples half as large save about {format_bytes(footprint.activations / 2)}.")
    if footprint.data > large:
        remedies.append(f"Fewer loader workers or a smaller batch save up to {format_bytes(footprint.data)}.")
    if footprint.runtime > large:
        remedies.append(
            f"The process holds {format_bytes(footprint.runtime)} before it trains, with its libraries and any data "
            "kept in memory. The budget includes that."
        )
    return ["What would help:", *(f"- {remedy}" for remedy in remedies)]
