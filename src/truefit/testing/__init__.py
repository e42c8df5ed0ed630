"""Helpers for users' test suites."""

from truefit.testing.signatures import assert_dataclass_signature_match

__all__ = ["assert_dataclass_signature_match"]
