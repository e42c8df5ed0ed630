"""The launcher's global settings that change what is computed or shown, for its workers to take on."""

import sys
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.utils.hooks import RemovableHandle


@dataclass(frozen=True)
class Settings:
    threads: int
    dtype: torch.dtype
    precisions: tuple[str, ...]
    deterministic: tuple[bool, bool]
    cudnn: tuple[bool, bool]
    anomalies: bool
    terminals: tuple[bool, bool]
    arguments: list[str]
    next_hook: int  # a hook with the number of one that the model came with would replace it

    @classmethod
    def capture(cls, processes: int) -> Self:
        return cls(
            max(torch.get_num_threads() // processes, 1),
            torch.get_default_dtype(),
            tuple(backend.fp32_precision for backend in _backends()),
            (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
            (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic),
            torch.is_anomaly_enabled(),
            (sys.stdout.isatty(), sys.stderr.isatty()),
            sys.argv,
            RemovableHandle.next_id,
        )

    def apply(self) -> None:
        torch.set_num_threads(self.threads)
        torch.set_default_dtype(self.dtype)
        for backend, precision in zip(_backends(), self.precisions, strict=True):
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision
        if self.deterministic[0]:
            torch.use_deterministic_algorithms(True, warn_only=self.deterministic[1])
        torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = self.cudnn
        torch.set_anomaly_enabled(self.anomalies)
        sys.argv[:] = self.arguments
        RemovableHandle.next_id += self.next_hook


def _backends() -> list[Any]:
    backends: Any = torch.backends
    return [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]
