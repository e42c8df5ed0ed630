"""Without a GPU, the other tests in this folder run on the simulated device."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow  # it builds a back end


@pytest.mark.skipif(torch.accelerator.is_available(), reason="they run on this process's accelerator")
def test_all_pass_on_the_simulated_device():
    folder = Path(__file__).parent
    command = [sys.executable, "-m", "pytest", "-q", "-rfEs", "-p", "tests.cuda.simulated", folder]
    result = subprocess.run(command, cwd=folder.parents[1], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "there is no accelerator" not in result.stdout
