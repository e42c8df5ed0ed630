"""The entry point of a worker that `launch` has started."""

import io
import os
import shutil
import sys
import threading
import time
import warnings
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, TextIO

import torch
import torch.distributed as dist
from torch.distributed import FileStore  # type: ignore[attr-defined]

from truefit.core.errors import TruefitWarning, WorkerError
from truefit.distributed import serialization, shipping
from truefit.distributed.launch import end_group
from truefit.distributed.local_weights import Trained
from truefit.distributed.rank_context import RankContext
from truefit.distributed.world import World, backend_for

_GRACE_SECONDS = 10.0  # a rank that waits for the one that hangs knows more, so it goes first
_SECONDS_TO_START = 600.0


def main() -> NoReturn:
    launcher = _Launcher(Connection(int(sys.argv[1])))
    folder, rank, processes, device, timeout, trains, settings = launcher.connection.recv()
    threading.Thread(target=launcher.listen, args=(folder,), name="truefit-launcher", daemon=True).start()
    settings.apply()
    sys.stdout = _Forwarded(launcher, "stdout", sys.stdout, settings.terminals[0], silent=rank > 0)
    sys.stderr = _Forwarded(launcher, "stderr", sys.stderr, settings.terminals[1], silent=False)
    warnings.showwarning = launcher.warn  # type: ignore[assignment]
    warnings.simplefilter("always", TruefitWarning)
    try:
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)
        task, stored, work = shipping.read_job(folder, device)
        # A store in a file listens on no port.
        store, wait = FileStore(str(folder / "store"), processes), timedelta(seconds=_SECONDS_TO_START)
        dist.init_process_group(backend_for(device), timeout=wait, world_size=processes, rank=rank, store=store)
        known = shipping.Known(task)
        world = World(device, timeout)
        launcher.context = RankContext(world, stored, True, folder if trains else None, launcher.return_weights)
        result = work(launcher.context)
        launcher.send("result", known.dumps(result) if rank == 0 else None)
    except BaseException as error:
        launcher.send("error", serialization.portable(error, rank))
    # Ending now would look to a slower rank like a lost connection. The launcher ends all together.
    threading.Event().wait()
    raise SystemExit


class _Launcher:
    """The connection to it."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self.pid = connection, os.getpid()
        self.context: RankContext | None = None
        self._lock = threading.RLock()

    def send(self, *message: Any) -> None:
        with self._lock, suppress(OSError):
            self.connection.send(message)

    def warn(self, message: Warning | str, category: type[Warning], filename: str, line: int, *_: Any) -> None:
        if os.getpid() != self.pid:
            print(warnings.formatwarning(message, category, filename, line), end="", file=sys.stderr)
            return
        base = next(kind for kind in category.__mro__ if kind is TruefitWarning or kind.__module__ == "builtins")
        self.send("warning", str(message), base, filename, line)

    def return_weights(self, trained: Trained) -> None:
        packed = serialization.Packed(trained)
        self.send("trained", packed.write(packed.size).numpy().tobytes())

    def listen(self, folder: Path) -> None:
        """Ends this process and its children when the launcher has gone, and says if no rank makes progress."""
        number, stalled = None, False
        with suppress(EOFError, OSError):
            while True:
                if self.connection.poll(0.1):
                    number = self.connection.recv()
                if (context := self.context) is not None:
                    context.signal, world = number, context.world
                    if not stalled and time.monotonic() > world.last_progress + world.timeout + _GRACE_SECONDS:
                        stalled = True
                        error = WorkerError(
                            f"Rank {world.rank} hung: it made no progress in {world.timeout:g} s. If a step can take "
                            "that long, raise worker_timeout."
                        )
                        self.send("error", serialization.portable(error, world.rank))
        shutil.rmtree(folder, ignore_errors=True)
        end_group(self.pid)


class _Forwarded(io.TextIOBase):
    """Text goes to the launcher's stream, which may be a notebook's."""

    encoding = "utf-8"

    def __init__(self, launcher: _Launcher, name: str, inherited: TextIO, terminal: bool, *, silent: bool) -> None:
        self._launcher, self._name, self._inherited = launcher, name, inherited
        self._terminal, self._silent = terminal, silent

    def write(self, text: str) -> int:
        if self._silent:
            return len(text)
        if os.getpid() != self._launcher.pid:  # a loader's worker, which must not use the connection
            print(text, end="", file=self._inherited, flush=True)
        else:
            self._launcher.send(self._name, text)
        return len(text)

    def isatty(self) -> bool:
        return self._terminal

    def fileno(self) -> int:
        return self._inherited.fileno()
