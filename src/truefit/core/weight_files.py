"""Weights that stay in safetensors files until a process needs them."""

import ctypes
from collections import defaultdict
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from truefit.core.absent import set_values
from truefit.core.errors import ConfigError

_NAMES_SHOWN = 5
# Those that every supported release of safetensors reads.
DTYPE_CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
}


@dataclass(frozen=True)
class Stored:
    """Where one tensor is. `stride` is that of the live tensor, since the file has it in row-major order."""

    path: Path
    key: str
    dtype: torch.dtype
    stride: tuple[int, ...]

    @classmethod
    def write(cls, tensor: Tensor, path: Path) -> "Stored":
        values = tensor.detach().cpu().contiguous()
        save_file({"values": torch.view_as_real(values) if values.is_complex() else values}, path)
        return cls(path, "values", tensor.dtype, torch.empty_like(tensor, device="meta").stride())

    def mapped(self) -> Tensor:
        """It takes memory only as it is read, and changes to it do not reach the file."""
        with safe_open(self.path, "pt") as file:
            values = file.get_tensor(self.key)
        if self.dtype.is_complex and not values.is_complex():
            values = torch.view_as_complex(values)
        return values if (values.dtype, values.stride()) == (self.dtype, self.stride) else self._copy(values, "cpu")

    def read(self, device: torch.device) -> Tensor:
        return self._copy(self.mapped(), device)

    def _copy(self, values: Tensor, device: torch.device | str) -> Tensor:
        return torch.empty_strided(values.shape, self.stride, dtype=self.dtype, device=device).copy_(values)


def locate(model: nn.Module, weights: str | PathLike[str] | None) -> dict[str, Stored]:
    """The place of each parameter and buffer that is on the meta device, by its first name."""
    names: dict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        if tensor.is_meta:
            names[tensor].append(name)
    if not names:
        return {}
    if weights is None:
        raise ConfigError(
            f"{next(iter(names.values()))[0]} is on the meta device. Give the Task weights=..., the safetensors file "
            "or folder that holds the model's values, or load them yourself."
        )
    entries = _entries(Path(weights))
    # transformers saves a backbone without the name that a model with a head gives it.
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    found, missing = {}, []
    for tensor, own in names.items():
        key = next((key for key in (*own, *(name.removeprefix(prefix) for name in own)) if key in entries), None)
        if key is None:
            missing.append(own[0])
        elif entries[key][1] != tuple(tensor.shape):
            raise ConfigError(f"{key} has shape {entries[key][1]} in {weights} and {tuple(tensor.shape)} in the model.")
        else:
            found[own[0]] = Stored(entries[key][0], key, tensor.dtype, tensor.stride())
    if missing:
        more = f" and {len(missing) - _NAMES_SHOWN} more" * (len(missing) > _NAMES_SHOWN)
        raise ConfigError(
            f"{weights} has no values for {', '.join(missing[:_NAMES_SHOWN])}{more}. Build what is not in the files, "
            "such as a new head or a module that computes its own buffers, outside the meta device."
        )
    return found


def map_in(model: nn.Module, stored: dict[str, Stored], *, parameters: bool = True) -> None:
    tensors = dict(model.named_buffers()) | (dict(model.named_parameters()) if parameters else {})
    for name in stored.keys() & tensors.keys():
        set_values(tensors[name], stored[name].mapped())


def memory_of(tensor: Tensor) -> memoryview:
    """Of a contiguous one on the CPU, which must outlive it. `numpy()` would forbid resizing that for good."""
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def _entries(path: Path) -> dict[str, tuple[Path, tuple[int, ...]]]:
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files or not files[0].exists():
        raise ConfigError(f"weights={str(path)!r} is no safetensors file, and no folder that holds any.")
    entries: dict[str, tuple[Path, tuple[int, ...]]] = {}
    for name in files:
        try:
            with safe_open(name, "pt") as file:
                shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"Cannot read {name} as safetensors: {error}. Copy or save it again.") from None
        if twice := sorted(shapes.keys() & entries.keys()):
            raise ConfigError(f"{twice[0]} is in both {entries[twice[0]][0]} and {name}. Keep one model in the folder.")
        entries |= {key: (name.absolute(), shape) for key, shape in shapes.items()}
    return entries
