"""An optimizer's state and groups, by the names of the parameters instead of their positions."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truefit.checkpoint.decoding import Decoder
from truefit.checkpoint.encoding import Encoder, form_of
from truefit.checkpoint.weights import unmatched_names
from truefit.core import tree
from truefit.core.absent import Offloaded, is_absent
from truefit.core.errors import CheckpointError
from truefit.core.optimizers import optimizers_in

Record = dict[str, Any]


class NamedOptimizer:
    """One optimizer has its own record, and several have a list of theirs under "optimizers"."""

    def __init__(self, optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> None:
        self._members = [_Member(each, parameters) for each in optimizers_in(optimizer)]

    def record(self, encoder: Encoder) -> Record:
        records = [member.record(encoder) for member in self._members]
        return records[0] if len(records) == 1 else {"optimizers": records}

    def differences(self, record: Record) -> Iterator[str]:
        records = record.get("optimizers", [record])
        if len(records) != len(self._members):
            yield f"the number of optimizers is {len(records)} in the checkpoint and {len(self._members)} now"
            return
        for number, (member, own) in enumerate(zip(self._members, records, strict=True)):
            yield from (f"optimizer {number}: {line}" if records[1:] else line for line in member.differences(own))

    def load(self, record: Record, decoder: Decoder, device: torch.device) -> None:
        for member, own in zip(self._members, record.get("optimizers", [record]), strict=True):
            member.load(own, decoder, device)


class _Member:
    def __init__(self, optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> None:
        self._optimizer, self._parameters = optimizer, parameters
        names = {parameter: name for name, parameter in sorted(parameters.items(), key=lambda item: item[0])}
        for number, group in enumerate(optimizer.param_groups):
            for parameter in group["params"]:
                if parameter not in names:
                    raise CheckpointError(
                        f"Group {number} of the optimizer holds a tensor of shape {list(parameter.shape)} that has no "
                        "name, so its state cannot be saved or restored. Make it a parameter of the model or the loss."
                    )
        self._groups = [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]

    def record(self, encoder: Encoder) -> Record:
        packed = dict(self._optimizer.state_dict())
        groups, state = packed.pop("param_groups"), dict(packed.pop("state"))
        by_name = {}
        for position, name in self._positions(groups).items():
            if position in state:
                value = encoder.encode(state.pop(position), ("optimizer.state", name))
                by_name[name] = {"placement": _placement(self._parameters[name]), "value": value}
        return {
            "groups": [
                {"parameters": names, "settings": encoder.encode(_settings(group), ("optimizer.param_groups", number))}
                for number, (names, group) in enumerate(zip(self._groups, groups, strict=True))
            ],
            "state": by_name,
            # Some optimizers keep state that belongs to no parameter, or add keys to their state_dict.
            "shared_state": encoder.encode(state, ("optimizer.state",)),
            "other": encoder.encode(packed, ("optimizer.state_dict()",)),
        }

    def differences(self, record: Record) -> Iterator[str]:
        """The order inside a group is free. That of the groups is not, since a scheduler knows them by position."""
        saved = [group["parameters"] for group in record["groups"]]
        if len(saved) != len(self._groups):
            yield f"the number of optimizer groups is {len(saved)} in the checkpoint and {len(self._groups)} now"
            return
        for number, (then, now) in enumerate(zip(saved, self._groups, strict=True)):
            yield from unmatched_names(f"in optimizer group {number},", then, now)

    def load(self, record: Record, decoder: Decoder, device: torch.device) -> None:
        optimizer = self._optimizer
        groups = optimizer.state_dict()["param_groups"]
        positions = self._positions(groups)
        for group, saved in zip(groups, record["groups"], strict=True):
            group.update(decoder.decode(saved["settings"], device))
        optimizer.state.clear()  # first, or the old state and the new would be in memory together
        step_on_device = {
            position
            for group in groups
            if group.get("fused") or group.get("capturable")
            for position in group["params"]
        }
        state = decoder.decode(record["shared_state"], device)
        for position, name in positions.items():
            if (entry := record["state"].get(name)) and not is_absent(self._parameters[name]):
                state[position] = _state_of(self._parameters[name], entry, decoder, position in step_on_device)
        packed = {**decoder.decode(record["other"], device), "param_groups": groups}
        if type(optimizer).load_state_dict is not Optimizer.load_state_dict:
            optimizer.load_state_dict({**packed, "state": state})
            return
        # torch's own method would cast the state to the parameter's dtype, which rounds a float32 counter or master
        # copy beside bfloat16 weights.
        optimizer.load_state_dict({**packed, "state": {}})
        for key, value in state.items():
            optimizer.state[self._parameters[positions[key]] if key in positions else key] = value

    def _positions(self, packed_groups: list[dict[str, Any]]) -> dict[int, str]:
        return {
            position: name
            for group, names in zip(packed_groups, self._groups, strict=True)
            for position, name in zip(group["params"], names, strict=True)
        }


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _placement(parameter: Tensor) -> dict[str, Any]:
    form = form_of(parameter)
    return {"device": form["device"], "stride": form.get("stride")}


def _state_of(parameter: Tensor, entry: Record, decoder: Decoder, step_on_device: bool) -> Any:
    if entry["placement"] == _placement(parameter):
        return decoder.decode(entry["value"], parameter.device)
    # The parameter has moved to another device or memory layout, and its state follows. A decoder of its own lets go
    # of each tensor once that has been moved.
    state = Decoder(decoder.reader, decoder.tier).decode(entry["value"])
    follow = partial(_following, parameter)
    return {
        key: value if key == "step" and not step_on_device else tree.map_tensors(follow, value)
        for key, value in state.items()
    }


def _following(parameter: Tensor, value: Tensor) -> Tensor:
    if value.shape == parameter.shape and value.layout == parameter.layout == torch.strided:
        if isinstance(value, Offloaded):
            moved: Any = value.to(parameter.device)
            return moved.zeros(torch.empty_like(parameter, dtype=value.dtype, device="meta")).copy_(moved)
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return value.to(parameter.device)
