"""Real processes in one group, as torchrun would start them, that stay for many tests.

Two ranks each start afresh, with a hash seed and memory of their own. More are forked from one that has imported.
"""

import importlib
import os
import signal
import socket
import subprocess
import sys
import traceback
import warnings
from multiprocessing.connection import Connection, wait
from pathlib import Path

import cloudpickle

IMPORTED_ONCE = ["torch._dynamo", "torch.distributed.pipelining", "transformers.models.gpt2.modeling_gpt2"]


class Ranks:
    def __init__(self, size, folder):
        self.size, self._folder, self._starts, self._processes, self._connections = size, folder, 0, [], []

    def run(self, function):
        """What the function returns on each rank."""
        if not self._processes:
            self._start()
        for connection in self._connections:
            connection.send_bytes(cloudpickle.dumps(function))
        waiting = {connection: rank for rank, connection in enumerate(self._connections)}
        answers, patience = [(False, "no answer")] * self.size, 120
        while waiting and (ready := wait(list(waiting), patience)):
            for connection in ready:
                answers[waiting.pop(connection)] = answer = connection.recv()
                patience = patience if answer[0] else 2
        if failures := [f"rank {rank}: {value}" for rank, (ok, value) in enumerate(answers) if not ok]:
            self.close()
            raise AssertionError("\n".join(failures))
        return [cloudpickle.loads(value) for _, value in answers]

    def close(self):
        for process in self._processes:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        for connection in self._connections:
            connection.close()
        self._processes, self._connections = [], []

    def _start(self):
        self._starts += 1
        together = self.size if self.size > 2 else 1
        for first in range(0, self.size, together):
            ours, theirs = zip(*(socket.socketpair() for _ in range(together)), strict=True)
            descriptors = [end.fileno() for end in theirs]
            arguments = [first, self.size, self._folder / f"store-{self._starts}", *descriptors]
            process = subprocess.Popen(
                [sys.executable, "-m", "tests.distributed.ranks", *map(str, arguments)],
                cwd=Path(__file__).parents[2],
                env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
                pass_fds=descriptors,
                process_group=0,
            )
            for end in theirs:
                end.close()
            self._processes.append(process)
            self._connections += [Connection(end.detach()) for end in ours]


def _fork(descriptors):
    """In each process, which of the descriptors it keeps."""
    for name in IMPORTED_ONCE if descriptors[1:] else ():
        importlib.import_module(name)
    own = next((number for number in range(1, len(descriptors)) if os.fork() == 0), 0)
    for descriptor in {*descriptors} - {descriptors[own]}:
        os.close(int(descriptor))
    return own


def _serve(first, size, store, *descriptors):
    import torch.distributed as dist

    import truefit

    own = _fork(descriptors)
    connection = Connection(int(descriptors[own]))
    dist.init_process_group("gloo", rank=int(first) + own, world_size=int(size), store=dist.FileStore(store, int(size)))
    warnings.simplefilter("error", truefit.TruefitWarning)
    while True:
        job = connection.recv_bytes()
        try:
            connection.send((True, cloudpickle.dumps(cloudpickle.loads(job)())))
        except BaseException:
            connection.send((False, traceback.format_exc()))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
