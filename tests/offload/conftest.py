import sys

import pytest


@pytest.fixture
def small_tiles(monkeypatch):
    """Matrices of more than 1,000 elements count as too large to hold."""
    import truefit.planner.offloadable  # noqa: F401 (and all below it)

    for name, module in list(sys.modules.items()):
        for constant, value in (("WHOLE", 1000), ("TILE", 256)):
            if name.startswith("truefit.") and hasattr(module, constant) and vars(module)[constant] != "whole batches":
                monkeypatch.setattr(module, constant, value)
