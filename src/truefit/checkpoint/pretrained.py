"""A transformers model whose weights stay in their files, and saving one without loading it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from truefit.checkpoint.tensor_file import serialize
from truefit.core.absent import Offloaded
from truefit.core.errors import ConfigError
from truefit.core.randomness import CPU
from truefit.offload.blocks import SourceFile
from truefit.offload.moving import is_worth_offloading, move_in
from truefit.offload.storage import Storage, Tier
from truefit.offload.tensor import wrap

_PLACE_THEMSELVES = ("device_map", "quantization_config", "tp_plan", "gguf_file")


def from_pretrained(cls: Any, name_or_folder: str | os.PathLike[str], **kwargs: Any) -> Any:
    """What `cls.from_pretrained` returns, with the weights left in their safetensors files.

        model = truefit.from_pretrained(AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-1.7B", dtype=torch.float32)

    It takes no memory to speak of, and can be used as any model. A plan that has room for the weights loads them.
    The files must stay as they are. Its `save_pretrained` writes the weights a few megabytes at a time.
    """
    if not hasattr(cls, "from_pretrained"):
        raise ConfigError(f"from_pretrained takes a transformers class first, such as AutoModel, not {cls!r}.")
    if name := next((name for name in _PLACE_THEMSELVES if kwargs.get(name) is not None), None):
        raise ConfigError(f"from_pretrained leaves it to the plan where the weights go. Leave out {name}.")
    with _files_left_closed():
        found = cls.from_pretrained(name_or_folder, **kwargs)
    model = found[0] if isinstance(found, tuple) else found
    for tensor in chain(model.buffers(), (p for p in model.parameters() if not is_worth_offloading(p))):
        move_in(tensor)
    for module in model.modules():
        if hasattr(type(module), "save_pretrained"):
            module.save_pretrained = partial(save_offloaded, module)
    return found


def source_files(model: nn.Module) -> list[SourceFile]:
    """Those that its weights are read from now."""
    return list(dict.fromkeys(f for p in model.parameters() if isinstance(p, Offloaded) for f in p.backing.sources))


@contextmanager
def _files_left_closed() -> Iterator[None]:
    """transformers finds the files, renames, ties and converts as ever, but is handed tensors that have no memory."""
    from transformers import modeling_utils

    opener = partial(_Reader, modeling_utils.safe_open, Tier(CPU))  # type: ignore[attr-defined]
    with patch.object(modeling_utils, "safe_open", opener):
        yield


class _Reader:
    """Stands for `safetensors.safe_open`, which checks the file, and reads whatever is not worth leaving there."""

    def __init__(self, safe_open: Any, tier: Tier, path: str, *args: Any, **kwargs: Any) -> None:
        self._file, self._tier = safe_open(path, *args, **kwargs), tier
        self._tensors = SourceFile(Path(path)).tensors()

    def __enter__(self) -> "_Reader":
        return self

    def __exit__(self, *error: object) -> None:
        self._file.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def get_slice(self, name: str) -> Any:
        return _Slice(self._file.get_slice(name), self._tensors.get(name), self._tier)


class _Slice:
    def __init__(self, real: Any, stored: Any, tier: Tier) -> None:
        self._real, self._stored, self._tier = real, stored, tier

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __getitem__(self, index: Any) -> Tensor:
        if self._stored is None:
            return self._real[index]
        block, shape = self._stored
        form = torch.empty(shape, dtype=block.dtype, device="meta")
        tensor = wrap(Storage(block, form.numel(), block.dtype, CPU, self._tier), shape, form.stride())
        tensor = tensor if is_worth_offloading(tensor) else tensor.loaded()  # type: ignore[assignment]
        return tensor if index is ... else tensor[index]


def save_offloaded(model: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
    save, state = partial(type(model).save_pretrained, model, save_directory, *args), kwargs.get("state_dict")
    state = dict(model.state_dict() if state is None else state)
    folder = Path(save_directory)
    for file in source_files(model):
        file.require_apart_from(folder)
    if getattr(model, "_hf_peft_config_loaded", False) or not any(isinstance(t, Offloaded) for t in state.values()):
        return save(**kwargs)
    if kwargs.get("push_to_hub"):
        raise ConfigError("An offloaded model is saved first and uploaded afterwards. Use model.push_to_hub(...).")
    save(**kwargs | {"state_dict": {}})  # all but the weights
    if (args[0] if args else kwargs.get("is_main_process", True)) is False:
        return None
    state = _without_tied(model, state)
    if kwargs.get("save_original_format", True):
        from transformers.core_model_loading import revert_weight_conversion

        state = revert_weight_conversion(model, state)
    name = ".".join(filter(None, ("model", kwargs.get("variant"), "safetensors")))
    with (draft := folder / f".{name}").open("wb") as out:
        out.writelines(serialize(state, metadata={"format": "pt"}))
    draft.replace(folder / name)
    return None


def _without_tied(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Without the names that transformers ties again as it loads, unless they have come apart."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    left_out = {name for name, source in tied.items() if source in state and weights.get(name) is weights.get(source)}
    left_out.update(getattr(model, "_keys_to_ignore_on_save", None) or ())
    return {name: tensor for name, tensor in state.items() if name not in left_out}
