import pytest


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    """TRL reports each trainer that is made, unless it finds this."""
    monkeypatch.setenv("CI", "1")
