"""Running a job in a fresh process, and measuring its memory from outside.

The caller must not import torch: a child starts with its parent's peak.
"""

import json
import os
import subprocess
import sys
from typing import Any


def run_fresh(script: str, *arguments: object) -> dict[str, Any]:
    """The JSON object on the script's last line of output, with "peak" added: the kernel's figure, in bytes."""
    child = subprocess.Popen([sys.executable, script, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    assert child.stdout is not None
    output = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise SystemExit(f"{script} {' '.join(map(str, arguments))} ended with {child.returncode}.")
    return json.loads(output.splitlines()[-1]) | {"peak": usage.ru_maxrss * 1024}
