import re
import subprocess
import sys

import pytest
import torch

from truefit.core.arguments import parse_memory
from truefit.recipes.digits import load_digits

pytestmark = pytest.mark.slow  # a process of its own


def test_the_digits_are_all_there_and_none_is_in_both_parts():
    train, held_out = load_digits()
    assert (len(train), len(held_out)) == (1440, 357)
    assert len(torch.cat([train.tensors[0], held_out.tensors[0]]).unique(dim=0)) == 1797
    assert held_out.tensors[1].unique().tolist() == list(range(10))


def test_the_demo_runs_in_a_process_of_its_own():
    script = "from truefit.recipes import demo; demo._EPOCHS = 1; raise SystemExit(not demo.run_demo())"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    peak, plain = map(
        parse_memory, re.search(r"Peak memory: (.+), against the plain loop's (.+)", done.stdout).groups()
    )
    assert peak < plain
    assert "Verify: OK" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("Validation accuracy")
