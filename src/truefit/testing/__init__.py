"""Helpers for users' test suites."""

from truefit.testing.operators.harness import op_harness
from truefit.testing.parity import assert_parity
from truefit.testing.parity_models import ConvNet, ParityModel
from truefit.testing.signatures import assert_dataclass_signature_match

__all__ = ["ConvNet", "ParityModel", "assert_dataclass_signature_match", "assert_parity", "op_harness"]
