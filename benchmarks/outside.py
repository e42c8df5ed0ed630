"""Running a job in a fresh process, and measuring its memory from outside.

The caller must not import torch: a child starts with its parent's peak.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any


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
        file.seek(0)
        output = file.read()
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise SystemExit(f"{script} {' '.join(map(str, arguments))} ended with {child.returncode}.")
    return json.loads(output.splitlines()[-1]) | {"peak": usage.ru_maxrss * 1024, "earlier_peak": earlier * 1024}


def end_phase() -> None:
    """In the child: waits while the parent reads its peak and resets it."""
    os.kill(os.getpid(), signal.SIGSTOP)
