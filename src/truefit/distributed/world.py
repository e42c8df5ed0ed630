"""The process groups of one run: collectives of tensors and of Python values, and errors that all ranks raise."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from truefit.core import torch_private
from truefit.core.errors import WorkerError
from truefit.distributed import serialization

T = TypeVar("T")
Ranks = tuple[int, ...]

_FIRST_CHUNK = 4096  # most values fit, and then take one collective instead of two
_SECONDS_TO_REPORT = 3.0
_AGREED = "_on_every_rank"


class World:
    """A rank's view of the default process group. Every rank makes the same calls, in the same order.

    Python values go over gloo, and tensors over the device's own backend.

    Attributes:
        last_progress: when the last collective ended, by `time.monotonic`.
    """

    def __init__(self, device: torch.device, timeout: float) -> None:
        self.device, self.timeout = device, timeout
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.all_ranks: Ranks = tuple(range(self.size))
        self.last_progress = time.monotonic()
        store = torch_private.default_store()
        self._store = PrefixStore(f"truefit/{store.add(f'truefit/worlds/{self.rank}', 1)}", store)
        self._groups: dict[Ranks, Any] = {}
        self._lost: WorkerError | None = None
        self.create_groups([self.all_ranks])

    def create_groups(self, groups: Iterable[Ranks]) -> None:
        """A process group for each set of ranks that has none yet."""
        for ranks in sorted({ranks for ranks in groups if len(ranks) > 1} - self._groups.keys()):
            with self.communicating():
                timeout = timedelta(seconds=self.timeout)
                self._groups[ranks] = dist.new_group(list(ranks), timeout, backend_for(self.device))

    def close(self) -> None:
        for ranks, group in self._groups.items():
            if self.rank in ranks:
                dist.destroy_process_group(group)
        self._groups.clear()

    def group(self, ranks: Ranks) -> Any:
        return self._groups[ranks]

    def gather(self, value: T, ranks: Ranks | None = None) -> list[T]:
        """Every rank's value, as a copy with no graph."""
        ranks = ranks or self.all_ranks
        with torch_private.modes_off(), torch.no_grad():
            packed = serialization.Packed(value)
            own = packed.write(max(packed.size, _FIRST_CHUNK))
            length = torch.tensor([packed.size]).view(torch.uint8)
            heads = self.all_gather(torch.cat([length, own[:_FIRST_CHUNK]]), ranks)
            flats = [head[8:].clone() for head in heads]
            for position, head in enumerate(heads):
                if (size := int(head[:8].view(torch.int64))) > _FIRST_CHUNK:
                    flats[position] = own if ranks[position] == self.rank else torch.empty(size, dtype=torch.uint8)
                    self.broadcast(flats[position], ranks[position], ranks)
            return [serialization.unpack(flat, self.device) for flat in flats]

    def all_gather(self, tensor: Tensor, ranks: Ranks) -> list[Tensor]:
        """Every rank's tensor of one shape."""
        if len(ranks) == 1:
            return [tensor]
        found = [torch.empty_like(tensor) for _ in ranks]
        with self.communicating():
            dist.all_gather(found, tensor, self._groups[ranks])
        return found

    def broadcast(self, tensor: Tensor, source: int, ranks: Ranks | None = None) -> None:
        if len(ranks := ranks or self.all_ranks) > 1:
            with self.communicating():
                dist.broadcast(tensor, source, self._groups[ranks])

    def broadcast_each(self, sources: Iterable[tuple[Tensor, int]], ranks: Ranks) -> None:
        """All are under way before it waits for the first."""
        with self.communicating():
            works: list[Any] = [dist.broadcast(t, source, self._groups[ranks], async_op=True) for t, source in sources]
            for work in works:
                work.wait()

    def send(self, tensor: Tensor, rank: int) -> None:
        with self.communicating():
            dist.send(tensor, rank, self._groups[self.all_ranks])

    def receive(self, tensor: Tensor, rank: int) -> None:
        with self.communicating():
            dist.recv(tensor, rank, self._groups[self.all_ranks])

    def all_reduce(self, tensor: Tensor, ranks: Ranks, *, into: int | None = None) -> None:
        """Sums in place. With `into`, only that rank has the sum afterwards."""
        if len(ranks) > 1:
            with self.communicating():
                if into is None:
                    dist.all_reduce(tensor, group=self._groups[ranks])
                else:
                    dist.reduce(tensor, into, group=self._groups[ranks])

    def start_all_reduce(self, tensor: Tensor, ranks: Ranks) -> Any:
        """The tensor has the sum after `wait` for what this returns."""
        with self.communicating():
            return dist.all_reduce(tensor, group=self._groups[ranks], async_op=True)

    def wait(self, work: Any) -> None:
        with self.communicating():
            work.wait()

    def agree(self, value: T, error: BaseException | None = None) -> list[T]:
        """Like `gather`, but if any rank has an error, all raise that of the first."""
        reports = self.gather((None, serialization.portable(error, self.rank)) if error else (value, None))
        for rank, (_, data) in enumerate(reports):
            if data is not None:
                failure = error if error is not None and rank == self.rank else serialization.rebuilt(data)
                vars(failure)[_AGREED] = True
                try:
                    raise failure
                finally:  # or the traceback would hold this frame, and this frame the traceback
                    del failure, error
        return [found for found, _ in reports]  # type: ignore[misc]

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank does the work, and gets all results or the first error."""
        try:
            value = work()
        except Exception as error:
            return self.agree(None, error)  # type: ignore[arg-type]
        return self.agree(value)

    def once(self, work: Callable[[], T], rank: int = 0) -> T:
        """One rank does the work, and all get its result or its error."""
        return self.each(work if rank == self.rank else lambda: None)[rank]  # type: ignore[return-value]

    @contextmanager
    def communicating(self) -> Iterator[None]:
        """Turns torch's errors about connections into one that names the rank."""
        if self._lost is not None:
            raise self._lost
        try:
            with torch_private.modes_off():
                yield
        except RuntimeError as error:
            silent = " and ".join(map(str, self.missing_ranks(lost=True)))
            who = f"Rank {silent}" if silent else "A rank"
            timed_out = time.monotonic() - self.last_progress >= self.timeout
            what = (
                f"hung: it gave no answer in {self.timeout:g} s. If a step can take that long, raise worker_timeout"
                if timed_out
                else "stopped answering: it has failed, hung, or lost its network"
            )
            self._lost = WorkerError(f"{who} {what}.")
            raise self._lost from error
        self.last_progress = time.monotonic()

    def missing_ranks(self, *, lost: bool = False) -> list[int]:
        """For a rank that has stopped: those that have not stopped in the same way, after a short wait."""
        kind, deadline = "lost" if lost or self._lost else "stopped", time.monotonic() + _SECONDS_TO_REPORT
        missing = [rank for rank in self.all_ranks if rank != self.rank]
        with suppress(RuntimeError):  # the store may have gone with its host
            self._store.set(f"{kind}/{self.rank}", "")
            while missing and time.monotonic() < deadline:
                missing = [rank for rank in missing if not self._store.check([f"{kind}/{rank}"])]
                time.sleep(0.01 * bool(missing))
        return missing

    @property
    def is_connected(self) -> bool:
        return self._lost is None


def is_agreed(error: BaseException) -> bool:
    """Whether every rank is raising it, so that all may try again."""
    return vars(error).get(_AGREED, False)


def backend_for(device: torch.device) -> str:
    own = dist.get_default_backend_for_device(device)
    return "gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:{own}"
