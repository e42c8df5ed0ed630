from dataclasses import dataclass

import pytest

from truefit import adapters
from truefit.testing import assert_dataclass_signature_match


class Layer:
    def __init__(self, width, depth=1): ...


@dataclass
class LayerConfig:
    size: int
    depth: str = "types and defaults are not compared"
    _target_: str = "Layer"


@pytest.mark.parametrize("name", ["LinearAdapter", "ResidualAddAdapterStrategy", "ReturnResultAdapterStrategy"])
def test_our_configs_match_their_classes(name):
    result = assert_dataclass_signature_match(getattr(adapters, name), getattr(adapters, f"{name}Config"))
    assert result == (True, None, None)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (False, {"width"}, {"size"})),
        ({"ignore_args": ["width"]}, (False, set(), {"size"})),
        ({"remap_args": {"width": "size"}}, (True, None, None)),
        ({"remap_args": {"size": "width"}}, (True, None, None)),
        ({"remap_args": {"width": "other"}, "ignore_args": ["other", "size"]}, (True, None, None)),
        ({"remap_args": {"width": "other"}, "ignore_args": ["width", "size"]}, (False, {"other"}, set())),
    ],
)
def test_names_are_renamed_then_ignored_then_compared(options, expected):
    assert assert_dataclass_signature_match(Layer, LayerConfig, **options) == expected
