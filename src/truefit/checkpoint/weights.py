"""The parameters, buffers and extra state of live modules: recording them, comparing them, overwriting them."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truefit.checkpoint.decoding import Decoder
from truefit.checkpoint.encoding import Encoder, Node, form_of, tensor_obstacle
from truefit.checkpoint.files import Digest, digest_of
from truefit.checkpoint.tensor_file import serialize
from truefit.core.absent import is_absent
from truefit.core.randomness import CPU
from truefit.core.state import identical
from truefit.core.torch_private import own_buffers

Record = dict[str, dict[str, Node]]  # "parameters", "buffers" and "extra_state", each by name

# The owner of the parameters that belong to no module.
_OUTSIDE = "outside"


class Weights:
    """A name starts with its owner, as in "model.head.bias". A tied tensor is listed under each of its names."""

    def __init__(self, modules: Mapping[str, nn.Module], parameters: Mapping[str, Tensor]) -> None:
        # The model comes first, so that it owns what it shares with the loss, and can be loaded alone.
        self._roots = dict(sorted(modules.items(), key=lambda item: item[0] != "model"))
        self._modules: dict[str, nn.Module] = {}
        self._parameters: dict[str, Tensor] = {}
        for owner, root in self._roots.items():
            self._modules.update(root.named_modules(prefix=owner, remove_duplicate=False))
            self._parameters.update(root.named_parameters(prefix=owner, remove_duplicate=False))
        inside = set(self._parameters.values())
        self._parameters |= {f"{_OUTSIDE}.{name}": value for name, value in parameters.items() if value not in inside}
        self._buffers = {
            f"{path}.{name}": buffer
            for path, module in self._modules.items()
            for name, buffer in own_buffers(module).items()
        }
        self._stateful = {
            path: module
            for path, module in self._modules.items()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }
        self.device = next((parameter.device for parameter in self._parameters.values()), CPU)

    def record(self, encoder: Encoder) -> tuple[Record, dict[str, Encoder]]:
        """Frozen parameters go to encoders of their own, one for each owner. All else goes to `encoder`."""
        frozen: dict[str, Encoder] = {}
        homes: dict[Tensor, str] = {}
        parameters = {}
        for name, parameter in self._parameters.items():
            home = None if parameter.requires_grad else homes.setdefault(parameter, name.partition(".")[0])
            chosen = encoder if home is None else frozen.setdefault(home, Encoder())
            parameters[name] = {"frozen": home, "value": chosen.encode(parameter, (name,))}
        persistent = self._persistent()
        buffers = {
            name: {"persistent": name in persistent, "value": encoder.encode(buffer, (name,))}
            for name, buffer in self._buffers.items()
        }
        extra_state = {
            path: encoder.encode(module.get_extra_state(), (f"{path}.get_extra_state()",))
            for path, module in self._stateful.items()
        }
        return {"parameters": parameters, "buffers": buffers, "extra_state": extra_state}, frozen

    def differences(self, record: Record, *, training: bool) -> Iterator[str]:
        """Without `training`, only those that stand in the way of loading the values."""
        saved = record["parameters"]
        yield from unmatched_names("parameter", saved, self._parameters)
        first_saved: dict[str, str] = {}
        first_live: dict[Tensor, str] = {}
        for name, parameter in self._parameters.items():
            if name not in saved:
                continue
            if obstacle := tensor_obstacle(parameter):
                yield f"{name} {obstacle}"
                continue
            fields, form = _fields(saved[name]), form_of(parameter)
            for aspect in ("shape", "dtype", "layout"):
                if fields[aspect] != form[aspect]:
                    yield f"{name} has {aspect} {fields[aspect]} in the checkpoint and {form[aspect]} now"
            if training and parameter.requires_grad == bool(saved[name]["frozen"]):
                then, now = ("frozen", "trained") if parameter.requires_grad else ("trained", "frozen")
                yield f"{name} is {then} in the checkpoint and {now} now"
            tied_then, tied_now = first_saved.setdefault(fields["name"], name), first_live.setdefault(parameter, name)
            if _fields(saved[tied_now])["name"] != fields["name"]:
                yield f"{name} is tied to {tied_now} now, but not in the checkpoint"
            elif training and self._parameters[tied_then] is not parameter:
                yield f"{name} is tied to {tied_then} in the checkpoint, but not now"
        # A buffer may change its shape in training, and one that is not persistent may appear only then.
        either = {name for name, entry in record["buffers"].items() if entry["persistent"]} | self._persistent()
        yield from unmatched_names(
            "buffer", *([name for name in side if name in either] for side in (record["buffers"], self._buffers))
        )
        yield from unmatched_names("extra state of", record["extra_state"], self._stateful)

    def fingerprint(self, record: Record, owner: str, read: Callable[[Tensor], Tensor]) -> Digest | None:
        """The digest of the owner's frozen file, were it made from the live values. None if they cannot make one."""
        firsts: dict[str, Tensor] = {}
        encoder = Encoder()
        for name, entry in record["parameters"].items():
            if entry["frozen"] == owner:
                live = self._parameters[name]
                first = firsts.setdefault(_fields(entry)["name"], live)
                if first is live:
                    encoder.encode(live, (name,))
                elif not identical(first, live):
                    return None
        return digest_of(serialize(encoder.tensors, read))

    def rehearse_extra_state(self, record: Record, decoder: Decoder) -> None:
        """Lets any `set_extra_state` refuse its value while the weights are still as they were."""
        for path, module in self._stateful.items():
            before = copy.deepcopy(module.get_extra_state())
            try:
                module.set_extra_state(decoder.decode(record["extra_state"][path], self.device))
            finally:
                module.set_extra_state(before)

    def load(self, record: Record, decoder: Decoder, frozen: Mapping[str, Decoder]) -> None:
        """The frozen parameters of an owner that is not in `frozen` stay as they are."""
        done: set[Tensor] = set()
        for name, entry in record["parameters"].items():
            parameter, source = self._parameters[name], frozen.get(entry["frozen"]) if entry["frozen"] else decoder
            if source is None or parameter in done or is_absent(parameter):
                continue
            done.add(parameter)
            if parameter.layout == torch.strided:
                source.reader.fill(_fields(entry)["name"], parameter)
            else:
                _overwrite_sparse(parameter, source.tensor(_fields(entry), parameter.device))
        self._load_buffers(record["buffers"], decoder)
        for path, module in self._stateful.items():
            module.set_extra_state(decoder.decode(record["extra_state"][path], self.device))

    def _load_buffers(self, entries: dict[str, Node], decoder: Decoder) -> None:
        loaded: dict[str, Tensor] = {}
        taken: set[Tensor] = set()
        for name, entry in entries.items():
            path, _, attribute = name.rpartition(".")
            if path not in self._modules:
                continue
            module, live, value = self._modules[path], self._buffers.get(name), None
            if entry["value"] is not None:
                fields = _fields(entry)
                if fields["name"] in loaded:
                    value = loaded[fields["name"]]
                elif live is not None and live not in taken and _can_hold(live, fields):
                    # In place where possible, since other code may hold the same tensor.
                    decoder.reader.fill(fields["name"], value := live)
                    taken.add(live)
                else:
                    value = decoder.tensor(fields, self.device if live is None or live.is_meta else live.device)
                loaded[fields["name"]] = value
            if name in self._buffers:
                own_buffers(module)[attribute] = value
            else:
                vars(module).pop(attribute, None)  # the placeholder that a module may hold until it registers one
                module.register_buffer(attribute, value, persistent=False)

    def _persistent(self) -> set[str]:
        keys = (root.state_dict(prefix=f"{owner}.", keep_vars=True) for owner, root in self._roots.items())
        return {name for names in keys for name in names if name in self._buffers}


def part_of(record: Record, owner: str) -> Record:
    return {
        kind: {name: entry for name, entry in entries.items() if name.partition(".")[0] == owner}
        for kind, entries in record.items()
    }


def unmatched_names(noun: str, saved: Collection[str], live: Collection[str]) -> Iterator[str]:
    then, now = set(saved), set(live)
    yield from (f"{noun} {name} is in the checkpoint, but not here" for name in saved if name not in now)
    yield from (f"{noun} {name} is here, but not in the checkpoint" for name in live if name not in then)


def _fields(entry: Node) -> dict[str, Any]:
    return entry["value"]["$tensor"]


@torch.no_grad()
def _overwrite_sparse(parameter: Tensor, value: Tensor) -> None:
    if not parameter.is_sparse:  # the compressed layouts copy only between equal numbers of entries
        parameter.resize_as_sparse_(value)
    parameter.copy_(value)


def _can_hold(live: Tensor, fields: dict[str, Any]) -> bool:
    if tensor_obstacle(live) or live.layout != torch.strided or live.is_inference():
        return False
    form = form_of(live)
    dense = list(live.stride()) == form["stride"]  # an expanded view has less memory than entries
    return dense and all(form[aspect] == fields.get(aspect) for aspect in ("shape", "dtype", "stride"))
