import pytest

from truefit.recipes.doctor.checks import CHECKS
from truefit.recipes.doctor.report import examine


@pytest.mark.parametrize("check", CHECKS)
def test_the_doctor_finds_nothing_wrong(accelerator, check):
    outcome = examine(check, accelerator)
    assert outcome.result == "ok", outcome.traceback or outcome.detail
