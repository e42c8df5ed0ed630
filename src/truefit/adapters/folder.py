"""Saving an adapter to a folder in PEFT's format, and loading one."""

import json
from collections.abc import Collection, Mapping
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from truefit.adapters import config_file
from truefit.adapters.building import Part
from truefit.adapters.errors import BadArgument, NoMatch, listed
from truefit.adapters.low_rank import LowRank
from truefit.adapters.operations import install, names_in, sites_of
from truefit.adapters.site import base_modules, check_name, site_of
from truefit.adapters.stand_ins import FullCopy, own_tensors
from truefit.core.arguments import folder_path
from truefit.core.errors import AdapterError, warn

CONFIG, TENSORS, FINGERPRINT = "adapter_config.json", "adapter_model.safetensors", "truefit_base.json"
_PREFIX = "base_model.model."
_HASHED_AT_ONCE = 2**20


def save(model: nn.Module, folder: str | PathLike[str], name: str | None = None) -> None:
    """Writes one adapter straight into the folder. `name` may be left out if the model has only one."""
    home, names = folder_path("folder", folder), names_in(model)
    if name is None and len(names) != 1:
        raise BadArgument(f"save writes one adapter, and the model has: {listed(names)}. Add one, or pass name=...")
    name = names[0] if name is None else name
    own = sites_of(model, name)
    parts = [Part(path, site.host, site.layer[name], site.entries[name]) for path, site in own.items()]
    tensors = {
        prefix + key: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for prefix, site in zip(_prefixes(parts), own.values(), strict=True)
        for key, tensor in site.tensors_of(name).items()
    }
    try:
        config = json.dumps(config_file.describe(model, name, own), indent=2)
    except TypeError as error:
        raise AdapterError(f"The config of {name!r} cannot be saved: {error}. Keep to plain values.") from None
    try:
        home.mkdir(parents=True, exist_ok=True)
        # All is written before anything is replaced, so a full disk leaves an earlier adapter whole.
        with TemporaryDirectory(dir=home, prefix=".draft-") as draft:
            Path(draft, CONFIG).write_text(config + "\n")
            Path(draft, FINGERPRINT).write_text(json.dumps({"fingerprint": _fingerprint(model, parts)}) + "\n")
            save_file(tensors, Path(draft, TENSORS), metadata={"format": "pt"})
            for file in (TENSORS, CONFIG, FINGERPRINT):
                Path(draft, file).replace(home / file)
    except (OSError, SafetensorError) as error:
        raise AdapterError(f"Cannot save the adapter in {home}: {error}. Put that right, or save elsewhere.") from error


def load(model: nn.Module, folder: str | PathLike[str], name: str = "default") -> None:
    """Adds the adapter that `save` or PEFT wrote, as `add` would. It warns if the base has other weights than then."""
    home = folder_path("folder", folder)
    check_name(name, names_in(model))
    config, stored = _read_json(home / CONFIG), _read_tensors(home / TENSORS)
    try:
        with torch.random.fork_rng(devices=[]):
            parts = config_file.rebuild(model, config)
    except NoMatch as error:
        raise AdapterError(f"The adapter in {home} is for another base: it holds {listed(stored)}. {error}") from None
    except AdapterError as error:
        raise type(error)(f"{home / CONFIG} cannot be used: {error}") from None
    wanted = {
        prefix + key: tensor
        for prefix, part in zip(_prefixes(parts), parts, strict=True)
        for key, tensor in part.module.state_dict().items()
    }
    # PEFT saves the base's embeddings too, when they are adapted or resized.
    base = _base_tensors(model, ())
    base_copies = {key: base[plain] for key in stored if key not in wanted and (plain := _plain(key)) in base}
    _check_fit(home / TENSORS, stored, wanted | base_copies)
    if changed := [key for key, tensor in base_copies.items() if not _same(stored[key], tensor)]:
        warn(
            f"{home / TENSORS} holds other values for the base's {listed(changed)} than the model has. The model "
            "keeps its own, so its outputs may differ. Load the adapter onto the base that it was trained on."
        )
    if (home / FINGERPRINT).exists() and _read_json(home / FINGERPRINT) != {"fingerprint": _fingerprint(model, parts)}:
        warn(
            f"The adapter in {home} was trained on another base: the fingerprint of the weights differs. "
            "Unless that is meant, as with another dtype, load it onto the base that it was trained on."
        )
    for key, tensor in wanted.items():
        tensor.copy_(stored[key])
    install(model, name, parts)


def _prefixes(parts: list[Part]) -> list[str]:
    """What the keys of each part start with. PEFT has an adapted attention's `out_proj` inside a `base_layer`."""
    nested = {
        part.host.out_proj
        for part in parts
        if isinstance(part.host, nn.MultiheadAttention) and isinstance(part.module, LowRank)
    }
    paths = (p.path.removesuffix("out_proj") + "base_layer.out_proj" if p.host in nested else p.path for p in parts)
    return [f"{_PREFIX}{path}." if path else _PREFIX for path in paths]


def _plain(key: str) -> str:
    return key.removeprefix(_PREFIX).replace(".base_layer.", ".")


def _same(stored: Tensor, live: Tensor) -> bool:
    return torch.equal(stored.to(live), live)


def _check_fit(file: Path, stored: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> None:
    faults = []
    if missing := [key for key in wanted if key not in stored]:
        faults.append(f"it is missing {listed(missing)}")
    if unused := [key for key in stored if key not in wanted]:
        faults.append(f"the model has no place for {listed(unused)}")
    if key := next((key for key in wanted if key in stored and stored[key].shape != wanted[key].shape), None):
        faults.append(f"{key!r} has shape {tuple(stored[key].shape)}, and the model needs {tuple(wanted[key].shape)}")
    if faults:
        raise AdapterError(
            f"{file} does not fit: {'; '.join(faults)}. Use the whole file, on the base that it was trained on."
        )


def _base_tensors(model: nn.Module, skipped: Collection[nn.Module]) -> dict[str, Tensor]:
    """The base's own state, whatever is merged into it or stands in for it."""
    keys, tensors = model.state_dict().keys(), {}
    for path, module in base_modules(model):
        if module not in skipped:
            site = site_of(module)
            for name, tensor in (site.base_tensors() if site else own_tensors(module)).items():
                tensors[f"{path}.{name}".lstrip(".")] = tensor.detach()
    return {key: tensor for key, tensor in tensors.items() if key in keys}


def _fingerprint(model: nn.Module, parts: list[Part]) -> str:
    """It leaves out what the adapter replaces, such as a head that starts at random."""
    digest = xxhash.xxh3_128()
    base = _base_tensors(model, {part.host for part in parts if isinstance(part.module, FullCopy)})
    for key, tensor in sorted(base.items()):
        digest.update(f"{key} {tensor.dtype} {tuple(tensor.shape)}".encode())
        for part in tensor.to_dense().contiguous().view(-1).split(_HASHED_AT_ONCE):  # it may be offloaded
            digest.update(part.cpu().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except OSError as error:
        raise AdapterError(f"Cannot read {file}: {error.strerror}. Pass the folder that holds {CONFIG}.") from None
    except ValueError as error:
        raise AdapterError(f"{file} is not valid JSON: {error}. Repair it, or save the adapter again.") from None


def _read_tensors(file: Path) -> dict[str, Tensor]:
    if not file.is_file():
        raise AdapterError(f"{file} is missing. truefit reads no pickle: save the adapter as safetensors.")
    try:
        return load_file(file)
    except (OSError, SafetensorError) as error:
        raise AdapterError(f"{file} is cut short or damaged: {error}. Copy or save the adapter again.") from None
