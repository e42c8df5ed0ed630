"""Running the checks, and saying what came of them on which machine."""

import io
import json
import platform
import time
import traceback
import warnings
from contextlib import redirect_stderr
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any, Literal

import torch

from truefit.core import randomness, tf32
from truefit.core.arguments import format_bytes
from truefit.core.devices import resolve_device
from truefit.memory import gauge
from truefit.recipes.doctor.checks import CHECKS, Failed, Skipped

_LONGEST_ERROR = 300


@dataclass(frozen=True)
class Outcome:
    check: str
    result: Literal["ok", "failed", "skipped"]
    seconds: float
    detail: str
    warnings: list[str]
    traceback: str | None

    def __str__(self) -> str:
        result = "FAILED" if self.result == "failed" else self.result
        return _row(self.check, result, f"{self.seconds:.1f}", self.detail)


def run_doctor(device_name: str, *, as_json: bool) -> bool:
    """True if no check has failed. The table comes row by row, so that a crash leaves what came before it."""
    device = resolve_device(device_name)
    machine, outcomes = _machine(device), []
    if not as_json:
        print(_heading(machine), flush=True)
    for name in CHECKS:
        outcomes.append(outcome := examine(name, device))
        if not as_json:
            print(outcome, flush=True)
    failed = [outcome.check for outcome in outcomes if outcome.result == "failed"]
    if as_json:
        print(json.dumps({"ok": not failed, **machine, "checks": list(map(asdict, outcomes))}, indent=2))
    elif failed:
        print(f"\nFailed: {', '.join(failed)}. Please report this, with the output of `truefit doctor --json`.")
    else:
        print("\nNo check failed.")
    return not failed


def examine(name: str, device: torch.device) -> Outcome:
    result: Literal["ok", "failed", "skipped"]
    started, trace = time.perf_counter(), None
    with warnings.catch_warnings(record=True) as caught, redirect_stderr(io.StringIO()):
        warnings.simplefilter("always")
        try:
            with randomness.aside(device), tf32.off():
                result, detail = "ok", CHECKS[name](device)
        except Skipped as reason:
            result, detail = "skipped", str(reason)
        except Failed as fault:
            result, detail = "failed", str(fault)
        except Exception as error:
            result, detail = "failed", f"{type(error).__name__}: {error}"[:_LONGEST_ERROR]
            trace = traceback.format_exc()
    said = list(dict.fromkeys(str(warning.message) for warning in caught))
    return Outcome(name, result, round(time.perf_counter() - started, 2), detail, said, trace)


def _machine(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif device.type == "cpu":
        name = f"{torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"
    else:
        name = platform.machine()
    try:
        version = metadata.version("truefit")
    except metadata.PackageNotFoundError:
        version = "(not installed)"
    return {
        "truefit": version,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "device": str(device),
        "device_name": name,
        "free_memory": gauge.free(device),
    }


def _heading(machine: dict[str, Any]) -> str:
    lines = [
        "truefit {truefit}, torch {torch}, Python {python}, {system}".format(**machine),
        f"Device: {machine['device']} ({machine['device_name']}), {format_bytes(machine['free_memory'])} free",
        "",
        _row("Check", "Result", "Seconds", "Against a plain loop"),
        _row("-" * 13, "-" * 7, "-" * 7, "-" * 20),
    ]
    return "\n".join(lines)


def _row(check: str, result: str, seconds: str, detail: str) -> str:
    """Of a Markdown table."""
    return f"| {check:13} | {result:7} | {seconds:>7} | {' '.join(detail.replace('|', '/').split())} |"
