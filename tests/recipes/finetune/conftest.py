import functools
import json
import sys
from types import SimpleNamespace

import pytest

from tests.recipes.finetune import toys
from truefit.cli.main import main


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return functools.cache(lambda build: toys.saved(build, tmp_path_factory.mktemp(build.__name__)))


@pytest.fixture
def finetune(tmp_path, monkeypatch, capsys):
    """Runs the command in this process and in `tmp_path`, and insists on its exit code."""
    monkeypatch.chdir(tmp_path)

    def call(kind, model, data, *flags, out="run", code=0):
        arguments = ["finetune", kind, "--model", model, "--data", data, "--out", out, "--device", "cpu", *flags]
        monkeypatch.setattr(sys, "argv", ["truefit", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            main()
        stdout, stderr = capsys.readouterr()
        assert end.value.code == code, stderr
        record = None if code or "--dry-run" in flags else json.loads((tmp_path / out / "finetune.json").read_text())
        return SimpleNamespace(stdout=stdout, stderr=stderr, record=record)

    return call
