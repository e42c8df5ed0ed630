"""Python's, NumPy's and torch's global generators, handled as one."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")


class RandomState(NamedTuple):
    """The state of the host's three generators, and of the device's own. Python's and NumPy's may be left out."""

    python: Any
    numpy: Any
    host: Tensor
    device: torch.device
    accelerator: Tensor | None

    @classmethod
    def capture(cls, device: torch.device = CPU, *, torch_only: bool = False) -> Self:
        accelerator = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        if torch_only:
            return cls(None, None, torch.default_generator.get_state(), device, accelerator)
        return cls(random.getstate(), np.random.get_state(), torch.default_generator.get_state(), device, accelerator)

    def to_dict(self) -> dict[str, Any]:
        states = {"python": self.python, "numpy": self.numpy, "host": self.host, "accelerator": self.accelerator}
        return states | {"device": self.device.type}

    @classmethod
    def from_dict(cls, saved: dict[str, Any], device: torch.device) -> Self:
        """The state of another kind of device is left out."""
        accelerator = saved["accelerator"] if saved["device"] == device.type else None
        return cls(saved["python"], saved["numpy"], saved["host"], device, accelerator)

    def host_draws_since(self, earlier: Self) -> bool:
        """Whether Python's or NumPy's generator has moved."""
        same_numpy = all(map(np.array_equal, self.numpy, earlier.numpy))
        return self.python != earlier.python or not same_numpy

    def restore(self) -> None:
        if self.python is not None:
            random.setstate(self.python)
            np.random.set_state(self.numpy)
        torch.set_rng_state(self.host)
        if self.accelerator is not None:
            torch.get_device_module(self.device).set_rng_state(self.accelerator, self.device)


@contextmanager
def aside(device: torch.device = CPU) -> Iterator[None]:
    """Whatever is drawn inside leaves the generators as they were."""
    state = RandomState.capture(device)
    try:
        yield
    finally:
        state.restore()


def seed_all(seed: int, device: torch.device = CPU) -> None:
    """Seeds the host's generators and this device's, and no other device's."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed % 2**64)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed % 2**64).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def derive_seed(*parts: int | str) -> int:
    """A seed that depends on the parts alone, in every process and release."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
