"""Runs docs/teaching-facts.md on the real model, with each command's peak memory, and asks for all twenty facts.

python benchmarks/teaching_facts.py [FOLDER]   FOLDER keeps the runs, so a second start resumes them

If llama.cpp's converter and llama-completion are on the PATH, their answers are compared too.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "examples"))
from facts import FACTS, HELD_OUT, asked  # noqa: E402

BUDGET, LEAST_FACTS, LEAST_RANKED = 10**9, 18, 0.9
QUESTIONS = [asked(HELD_OUT, question) for question, *_ in FACTS]
# Several commands in one process, which imports torch once.
IN_TURN = """
import json, sys
from truefit.cli.main import app
for words in json.loads(sys.argv[1]):
    app(words, standalone_mode=False)
    print(end="\\0")
"""


def commands() -> list[list[str]]:
    blocks = re.findall(r"^```sh\n(.*?)^```$", (ROOT / "docs/teaching-facts.md").read_text("utf-8"), re.M | re.S)
    return [shlex.split(line) for block in blocks for line in block.replace("\\\n", " ").splitlines()]


def run(words: list[str], *, quiet: bool = False) -> tuple[str, int]:
    """What it prints, and its peak in bytes."""
    match words:
        case ["truefit", *rest]:
            words = [sys.executable, "-m", "truefit", *rest]
        case ["python", script, *rest]:
            words = [sys.executable, str(ROOT / script), *rest]
    errors = subprocess.DEVNULL if quiet else None
    child = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, text=True)
    output, (_, status, usage) = child.stdout.read(), os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise SystemExit(f"{shlex.join(words)} ended with {child.returncode}.")
    return output, usage.ru_maxrss * 1024


def asking(words: list[str]) -> list[list[str]]:
    return [[question if word == QUESTIONS[0] else word for word in words] for question in QUESTIONS]


def main() -> bool:
    checks, answers = {}, []
    for words in commands():
        name, start = " ".join(words[:2] + words[-2:]), time.monotonic()
        if words[0] not in ("truefit", "python") and not shutil.which(words[0]):
            print(f"{words[0]} is not on the PATH, so llama.cpp is left out.")
            break
        if words[1] == "generate":
            output, peak = run([sys.executable, "-c", IN_TURN, json.dumps([each[1:] for each in asking(words)])])
            answers = [text.strip() for text in output.split("\0")[:-1]]
            right = sum(fact[2].lower() in text.lower() for fact, text in zip(FACTS, answers, strict=True))
            output = "\n".join(answers)
            checks[f"{right} of {len(FACTS)} facts are given back"] = right >= LEAST_FACTS
        elif words[0] == "llama-completion":
            texts = [run(each, quiet=True)[0] for each in asking(words)]
            theirs = [text.replace("[end of text]", "").strip().rpartition("\n")[2] for text in texts]
            same, output = sum(a == b for a, b in zip(answers, theirs, strict=True)), "\n".join(theirs)
            checks[f"llama.cpp gives {same} of {len(FACTS)} answers alike"] = same == len(FACTS)
        else:
            output, peak = run(words)
        print(f"$ {shlex.join(words)}\n{output}\n({time.monotonic() - start:.0f} s)\n", flush=True)
        if "--memory" in words:
            checks[f"{name}: peak {peak / 1e6:.0f} MB"] = peak <= BUDGET
    ranked = json.loads(Path("runs/pairs/finetune.json").read_bytes())["after"]["accuracy"]
    checks[f"DPO ranks {ranked:.0%} of the held-out pairs rightly"] = ranked >= LEAST_RANKED
    print("\n".join(f"{'ok' if passed else 'MISSED':<6}  {check}" for check, passed in checks.items()))
    return all(checks.values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        home = Path.cwd()
        (folder := Path(sys.argv[1] if sys.argv[1:] else scratch)).mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
        try:
            passed = main()
        finally:
            os.chdir(home)
    sys.exit(0 if passed else 1)
