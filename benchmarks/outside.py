"""Running a job in a fresh process, and measuring its memory from outside.

The caller must not import torch: a child starts with its parent's peak.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

os.environ.setdefault("TRUEFIT_PLAN_CACHE", "off")  # each job plans for itself, here and in the children


def run_fresh(script: str, *arguments: object) -> dict[str, Any]:
    """The JSON object on the script's last line of output, with "peak" added: the kernel's figure, in bytes.

    If the script calls `end_phase`, "earlier_peak" is that until then, and "peak" that from then on.
    """
    with tempfile.TemporaryFile("w+") as file:
        child, earlier = subprocess.Popen([sys.executable, script, *map(str, arguments)], stdout=file), 0
        _, status, usage = os.wait4(child.pid, os.WUNTRACED)
        if os.WIFSTOPPED(status):
            earlier = int(Path(f"/proc/{child.pid}/status").read_text().split("VmHWM:")[1].split()[0])
            Path(f"/proc/{child.pid}/clear_refs").write_text("5")
            os.kill(child.pid, signal.SIGCONT)
            _, status, usage = os.wait4(child.pid, 0)
        return _result(child, status, file) | {"peak": usage.ru_maxrss * 1024, "earlier_peak": earlier * 1024}


def run_in_turns(script: str, jobs: dict[str, Sequence[object]]) -> dict[str, dict[str, Any]]:
    """The same for several jobs, of which one runs at a time, each until it calls `end_phase`.

    A shared machine's speed drifts by the second, so times from one turn can be compared, and few others.
    """
    results: dict[str, dict[str, Any]] = {}
    children: dict[str, subprocess.Popen] = {}
    with ExitStack() as stack:
        files = {name: stack.enter_context(tempfile.TemporaryFile("w+")) for name in jobs}
        while waiting := [name for name in jobs if name not in results]:
            for name in waiting:
                if name in children:
                    os.kill(children[name].pid, signal.SIGCONT)
                else:
                    command = [sys.executable, script, *map(str, jobs[name])]
                    children[name] = subprocess.Popen(command, stdout=files[name])
                    stack.callback(children[name].kill)
                _, status, usage = os.wait4(children[name].pid, os.WUNTRACED)
                if not os.WIFSTOPPED(status):
                    results[name] = _result(children[name], status, files[name]) | {"peak": usage.ru_maxrss * 1024}
    return {name: results[name] for name in jobs}


def _result(child: subprocess.Popen, status: int, output: IO[str]) -> dict[str, Any]:
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise SystemExit(f"{' '.join(child.args[1:])} ended with {child.returncode}.")
    output.seek(0)
    return json.loads(output.read().splitlines()[-1])


def end_phase() -> None:
    """In the child: waits while the parent resets its peak, or gives the others their turn."""
    os.kill(os.getpid(), signal.SIGSTOP)
