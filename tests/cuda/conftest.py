import pytest
import torch

from truefit.core.devices import resolve_device


@pytest.fixture
def accelerator():
    """A GPU, or the simulated device."""
    if not torch.accelerator.is_available():
        pytest.skip("there is no accelerator")
    return resolve_device("auto")


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    return resolve_device("cuda")


@pytest.fixture
def device():
    """The CPU if there is nothing else."""
    return resolve_device("auto")
