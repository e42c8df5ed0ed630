"""Budgets on Apple's GPUs, with a stand-in for the bindings of torch 2.11. `truefit doctor` tries the real thing."""

import types

import pytest
import torch

from truefit import TruefitWarning
from truefit.memory import gauge, heap

MPS = torch.device("mps", 0)
RECOMMENDED = 16_000_000_000


@pytest.fixture
def metal(monkeypatch):
    state = types.SimpleNamespace(fraction=1.7, tensors=1_000_000_000, cached=2_000_000_000)

    def no_device_allocator(*_):
        raise RuntimeError("Allocator for mps is not a DeviceAllocator.")

    bindings = {
        "_mps_setMemoryFraction": lambda fraction: setattr(state, "fraction", fraction),
        "_mps_emptyCache": lambda: setattr(state, "cached", 0),
        "_mps_currentAllocatedMemory": lambda: state.tensors,
        "_mps_driverAllocatedMemory": lambda: state.tensors + state.cached,
        "_mps_recommendedMaxMemory": lambda: RECOMMENDED,
        "_accelerator_isAllocatorInitialized": no_device_allocator,
        "_accelerator_getMemoryInfo": no_device_allocator,
    }
    for name, function in bindings.items():
        monkeypatch.setattr(torch._C, name, function, raising=False)
    monkeypatch.delenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO", raising=False)
    return state


def test_memory_is_measured_and_handed_back(metal):
    with gauge.PeakMeter(MPS) as meter:
        assert (gauge.used(MPS), gauge.held(MPS), gauge.free(MPS)) == (3e9, 1e9, 13e9)
        heap.release(MPS)
    assert (gauge.used(MPS), meter.peak) == (1e9, 3e9)


def test_a_budget_is_the_allocators_limit_for_just_as_long_as_it_holds(metal):
    with heap.capped(MPS, 4_000_000_000):
        for inner, fraction in ((2_000_000_000, 0.125), (8_000_000_000, 0.25)):
            with pytest.raises(ZeroDivisionError), heap.capped(MPS, inner):
                assert metal.fraction == fraction
                _ = 1 / 0
            assert (metal.fraction, gauge.capacity(MPS)) == (0.25, 4e9)
    assert (metal.fraction, gauge.capacity(MPS)) == (1.7, RECOMMENDED)


@pytest.mark.parametrize(("ratio", "most"), [("0.0", "16.00 GB"), ("0.5", "8.00 GB"), ("2", "16.00 GB")])
def test_the_limit_from_the_environment_bounds_a_budget_and_comes_back(metal, monkeypatch, ratio, most):
    monkeypatch.setenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO", ratio)
    with pytest.warns(TruefitWarning, match=f"Going on with {most}"):
        budget = gauge.budget(10**11, MPS)
    with heap.capped(MPS, budget):
        assert metal.fraction == budget / RECOMMENDED
    assert metal.fraction == float(ratio)
