"""Real processes in one group, as torchrun would start them, that stay for many tests."""

import os
import socket
import subprocess
import sys
import traceback
import warnings
from multiprocessing.connection import Connection, wait
from pathlib import Path

import cloudpickle


class Ranks:
    def __init__(self, size, folder):
        self.size, self._folder, self._starts, self._processes = size, folder, 0, []

    def run(self, function):
        """What the function returns on each rank."""
        if not self._processes:
            self._start()
        for _, connection in self._processes:
            connection.send_bytes(cloudpickle.dumps(function))
        waiting = {connection: rank for rank, (_, connection) in enumerate(self._processes)}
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
        for process, connection in self._processes:
            process.kill()
            process.wait()
            connection.close()
        self._processes = []

    def _start(self):
        self._starts += 1
        for rank in range(self.size):
            ours, theirs = socket.socketpair()
            arguments = [theirs.fileno(), rank, self.size, self._folder / f"store-{self._starts}"]
            process = subprocess.Popen(
                [sys.executable, "-m", "tests.distributed.ranks", *map(str, arguments)],
                cwd=Path(__file__).parents[2],
                env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
                pass_fds=[theirs.fileno()],
            )
            theirs.close()
            self._processes.append((process, Connection(ours.detach())))


def _serve(descriptor, rank, size, store):
    import torch.distributed as dist

    import truefit

    connection = Connection(int(descriptor))
    dist.init_process_group("gloo", rank=int(rank), world_size=int(size), store=dist.FileStore(store, int(size)))
    warnings.simplefilter("error", truefit.TruefitWarning)
    while True:
        job = connection.recv_bytes()
        try:
            connection.send((True, cloudpickle.dumps(cloudpickle.loads(job)())))
        except BaseException:
            connection.send((False, traceback.format_exc()))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
