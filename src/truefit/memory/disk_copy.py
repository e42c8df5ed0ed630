"""Copies of tensors, kept out of memory."""

import tempfile
import weakref
from collections.abc import Iterator, Mapping
from typing import IO

import torch
from torch import Tensor

from truefit.core.absent import Offloaded

_SMALL = 4_000_000


class DiskCopy(Mapping[str, Tensor]):
    """Each look-up gives a fresh copy. Large tensors go to a temporary file with no name, so none is left behind."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._entries: dict[str, Tensor | tuple[int, Tensor, torch.device]] = {}
        self._file: IO[bytes] | None = None
        room = _SMALL
        for name, tensor in tensors.items():
            if isinstance(tensor, Offloaded):
                self._entries[name] = tensor.detach().clone()
                continue
            if tensor.layout != torch.strided or tensor.nbytes <= room:
                self._entries[name] = tensor.detach().clone()
                room -= tensor.nbytes if tensor.layout == torch.strided else 0
                continue
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._entries[name] = (self._file.tell(), torch.empty_like(tensor, device="meta"), tensor.device)
            self._file.write(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)

    def __getitem__(self, name: str) -> Tensor:
        entry = self._entries[name]
        if isinstance(entry, Tensor):
            return entry.clone()
        offset, form, device = entry
        assert self._file is not None
        flat = torch.empty(form.nbytes, dtype=torch.uint8)
        self._file.seek(offset)
        self._file.readinto(flat.numpy().data)  # type: ignore[attr-defined]
        values = flat.view(form.dtype).view(form.shape)
        return values.to(device) if form.is_contiguous() else torch.empty_like(form, device=device).copy_(values)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
