"""Starting workers on this machine, watching them, and leaving none behind."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import torch

from truefit.core.errors import ConfigError, WorkerError
from truefit.distributed import serialization, shipping
from truefit.distributed.local_weights import Trained
from truefit.distributed.rank_context import RankContext, context_in_group, is_in_group
from truefit.distributed.settings import Settings
from truefit.task import Task

T = TypeVar("T")

TIMEOUT = 600.0
_POLL_SECONDS = 0.1
_SECONDS_FOR_THE_REST = 5.0  # after one has failed: more than `World.missing_ranks` takes
_ENTRY = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); from truefit.distributed.worker import main; main()"
)


def on_ranks(
    task: Task,
    processes: int,
    device: torch.device,
    work: Callable[[RankContext], T],
    *,
    timeout: float = TIMEOUT,
    trains: bool = False,
    pending_signal: Callable[[], int | None] = lambda: None,
) -> T:
    """Has each of so many processes do the work: those of torchrun, or else new ones, whose rank 0 gives the result.

    If it `trains`, the model gets the workers' weights, also when all of them have ended with an error.
    """
    if is_in_group():
        with context_in_group(task, processes, device, timeout) as context:
            return work(context)
    require_devices(device, processes)
    with tempfile.TemporaryDirectory(prefix="truefit-") as name, ExitStack() as stack:
        folder = Path(name)
        shipping.write_job(folder, task, work)
        workers = []
        for rank in range(processes):
            own = device if device.type == "cpu" else torch.device(device.type, device.index + rank)
            workers.append(worker := _Worker.start(rank, processes))
            stack.callback(worker.end)
            worker.connection.send((folder, rank, processes, own, timeout, trains, Settings.capture(processes)))
        _watch(workers, pending_signal, timeout)
        if trains and all(worker.trained for worker in workers):
            shipping.load_trained(task, [worker.trained for worker in workers if worker.trained])
        # What goes wrong on one rank makes the others lose contact, which says less.
        for worker in sorted(workers, key=lambda worker: (not worker.died, isinstance(worker.error, WorkerError))):
            if worker.error is not None:
                raise worker.error
        return shipping.Known(task).loads(workers[0].result or b"")


def require_devices(device: torch.device, processes: int) -> None:
    if sys.platform == "win32" or not torch.distributed.is_available():
        raise ConfigError(
            "Several devices need Linux or macOS, and a torch with torch.distributed. Use one device, or on Windows "
            "use WSL."
        )
    if device.type != "cpu" and (count := torch.accelerator.device_count() - device.index) < processes:
        raise ConfigError(
            f"{processes} devices are needed, and there are {count} from {device} on. Use fewer stages or replicas, "
            'or device="cpu".'
        )


def end_group(leader: int) -> None:
    """Ends a worker together with its loader's workers."""
    if sys.platform != "win32":  # where none is started
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)


@dataclass
class _Worker:
    rank: int
    process: subprocess.Popen[bytes]
    connection: Connection
    done: bool = False
    died: bool = False
    result: bytes | None = None
    error: BaseException | None = None
    trained: Trained | None = None

    @classmethod
    def start(cls, rank: int, processes: int) -> "_Worker":
        ours, theirs = socket.socketpair()
        loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
        environment = os.environ | {
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
            "COLUMNS": str(shutil.get_terminal_size().columns),
            "OMP_NUM_THREADS": str(max(torch.get_num_threads() // processes, 1)),
            # A data set may take an order from a set, and all ranks must have the same.
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "").replace("random", "") or "0",
        }
        with theirs:
            # In a session of its own, it gets no Ctrl-C, and can be ended together with its loader's workers.
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _ENTRY, str(theirs.fileno()), json.dumps(list(map(str, sys.path)))],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return cls(rank, process, Connection(ours.detach()))

    def end(self) -> None:
        end_group(self.process.pid)
        self.process.wait()
        self.connection.close()

    def receive(self, warned: dict[str, int]) -> None:
        """`warned` has the rank that gave each warning first, which alone may repeat it."""
        try:
            kind, *content = self.connection.recv()
        except (EOFError, OSError):
            self.note_death()
            return
        if kind in ("stdout", "stderr"):
            with suppress(OSError):
                print(content[0], end="", file=getattr(sys, kind), flush=True)
        elif kind == "warning":
            text, category, filename, line = content
            if warned.setdefault(text, self.rank) == self.rank:
                warnings.warn_explicit(text, category, filename, line)
        elif kind == "trained":
            self.trained = serialization.unpack(
                torch.frombuffer(bytearray(content[0]), dtype=torch.uint8), torch.device("cpu")
            )
        elif kind == "result":
            self.done, self.result = True, content[0]
        else:
            self.done, self.error = True, serialization.rebuilt(content[0])

    def note_death(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        code = self.process.returncode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with exit code {code}"
        hint = " The system does that when it runs out of memory, which a lower memory= prevents." * ("SIGKILL" in how)
        self.done, self.died, self.error = True, True, WorkerError(f"Rank {self.rank} {how}.{hint}")


def _watch(workers: list[_Worker], pending_signal: Callable[[], int | None], timeout: float) -> None:
    warned: dict[str, int] = {}
    failed_at, signalled = None, False
    while busy := [worker for worker in workers if not worker.done]:
        ready: list[Any] = wait([worker.connection for worker in busy], _POLL_SECONDS)
        for worker in busy:
            if worker.connection in ready:
                worker.receive(warned)
            elif worker.process.poll() is not None and not worker.connection.poll():  # a child of its may hold the pipe
                worker.note_death()
        if not signalled and (number := pending_signal()):
            signalled = True
            with suppress(OSError):
                workers[0].connection.send(number)
        if failed := [worker for worker in workers if worker.error is not None]:
            failed_at = failed_at or time.monotonic()
            # The others are worth waiting for if they bring weights, or may know more.
            if not any(worker.trained for worker in failed):
                if any(worker.died or not isinstance(worker.error, WorkerError) for worker in failed):
                    return
                timeout = _SECONDS_FOR_THE_REST
            if time.monotonic() > failed_at + timeout:
                return
