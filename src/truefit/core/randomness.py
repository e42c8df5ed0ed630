"""Python's, NumPy's and torch's global generators, handled as one."""

import ctypes
import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")
_TWISTER_BYTES = 4 * (624 + 1)  # its words and its position


class RandomState(NamedTuple):
    """The state of the host's three generators, and of the device's own."""

    python: Any
    numpy: Any
    host: Tensor
    device: torch.device
    accelerator: Tensor | None

    @classmethod
    def capture(cls, device: torch.device = CPU, *, numpy: Any = None) -> Self:
        """`numpy` is NumPy's state, if that is known."""
        accelerator = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        numpy = numpy or np.random.get_state()
        return cls(random.getstate(), numpy, torch.default_generator.get_state(), device, accelerator)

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
        pairs = zip(self.numpy, earlier.numpy, strict=False)
        same_numpy = all(a == b if type(a) in (str, int, float) else np.array_equal(a, b) for a, b in pairs)
        return self.python != earlier.python or not same_numpy

    def torch_draws_since(self) -> bool:
        """Whether the device's generator has moved since this state."""
        if self.accelerator is None:
            return not torch.equal(self.host, torch.get_rng_state())
        return not torch.equal(self.accelerator, torch.get_device_module(self.device).get_rng_state(self.device))

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.host)
        if self.accelerator is not None:
            torch.get_device_module(self.device).set_rng_state(self.accelerator, self.device)


class Recorder:
    """Captures one state after another. NumPy's is slow to read, so it is read only if its memory has changed."""

    def __init__(self) -> None:
        self._memory, self._numpy = b"", None

    def capture(self, device: torch.device) -> RandomState:
        generator, memory = np.random.get_bit_generator(), b""  # type: ignore[attr-defined]
        if type(generator) is np.random.MT19937:
            memory = ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES)
        state = RandomState.capture(device, numpy=self._numpy if memory == self._memory else None)
        # A normal number that is kept for later lies elsewhere, and is taken with no change to that memory.
        self._memory, self._numpy = memory, state.numpy if memory and not state.numpy[3] else None
        return state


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
