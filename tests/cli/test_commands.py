import io
import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from truefit import Plan
from truefit.cli.main import main

SCRIPT = """
from tests.support import make_task, mlp, points
from tests.tuner.toys import Data, Sized
print("the script talks")
task = make_task(val_data=points())
number = 3
def with_batch_norm():
    return make_task(mlp(norm=True))
def pair():
    return Sized(), Data(batch_size=12)
def needs(argument): ...
if __name__ == "__main__":
    raise SystemExit("not as a script")
"""


@pytest.fixture
def truefit(tmp_path, monkeypatch, capsys):
    (tmp_path / "job.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["truefit", *arguments])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, *capsys.readouterr()

    return call


def test_help_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "truefit", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert all(command in done.stdout for command in ("demo", "doctor", "fit", "plan", "verify", "lr-find"))
    assert "truefit.cli" in done.stderr
    assert " torch\n" not in done.stderr


@pytest.mark.parametrize("command", ["doctor", "fit", "plan", "verify", "lr-find", "finetune text", "finetune image"])
def test_each_command_has_its_help(truefit, command):
    code, out, _ = truefit(*command.split(), "--help")
    assert (code, "--device" in out) == (0, True)


def test_a_name_that_the_output_cannot_encode_is_escaped(truefit, monkeypatch):
    truefit("fit", "job.py:task", "--run-dir", "運行")
    monkeypatch.setattr(sys, "stdout", piped := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert truefit("report", "運行")[0] == 0
    assert piped.buffer.getvalue().startswith(rb"\u904b\u884c")


def test_fit(truefit):
    code, out, err = truefit("fit", "job.py:task", "--steps", "3", "--plan", '{"micro_batch": 2}')
    assert code == 0
    assert "steps 3" in out
    assert "validation  loss" in out
    assert "micro-batches of 2 rows" in err


def test_a_plan_goes_from_one_command_to_the_next(truefit, tmp_path):
    code, out, _ = truefit("plan", "job.py:task", "--memory", "100GB", "--json")
    found = json.loads(out)
    assert (code, Plan.from_json(json.dumps(found["plan"]))) == (0, Plan())
    assert found["memory"]["weights"] == 8 * (40 + 2 * 72 + 27)
    (tmp_path / "plan.json").write_text(out)
    code, out, _ = truefit("verify", "job.py:task", "--plan", "plan.json", "--json")
    assert (code, json.loads(out)["ok"]) == (0, True)


@pytest.mark.parametrize("command", ["fit", "verify"])
def test_offload_dir(truefit, tmp_path, command):
    assert truefit(command, "job.py:task", "--plan", '{"offload": ["weights"]}', "--offload-dir", "spill")[0] == 0
    assert list((tmp_path / "spill").iterdir()) == []


def test_plan_as_text(truefit):
    out = truefit("plan", "job.py:task")[1]
    assert all(part in out for part in ("weights", "activations", "whole batches", "<- chosen"))


def test_a_module_and_a_datamodule_as_the_target(truefit):
    assert "steps 4 " in truefit("fit", "job.py:pair")[1]
    assert truefit("verify", "job.py:Sized", "--plan", '{"micro_batch": 2}')[0] == 0


def test_lr_find(truefit, tmp_path):
    code, out, _ = truefit("lr-find", "job.py:task", "--steps", "20", "--json", "--out", "curve.svg")
    found = json.loads(out)
    picture = ElementTree.parse(tmp_path / "curve.svg")
    points = picture.find("{*}polyline").get("points").split()
    mark = picture.find("{*}circle")
    assert (code, len(points)) == (0, 20)
    assert points[found["lr"].index(found["suggestion"])] == f"{mark.get('cx')},{mark.get('cy')}"
    out = truefit("lr-find", "job.py:task", "--steps", "20")[1]
    assert out == f"Suggested learning rate: {found['suggestion']:.3g}\n"


def test_lr_find_with_no_suggestion_or_nowhere_to_draw(truefit, tmp_path):
    code, out, _ = truefit("lr-find", "job.py:task", "--steps", "1", "--mode", "linear")
    assert (code, "not enough points" in out, (tmp_path / "lr-find.svg").exists()) == (1, True, True)
    for out in ("curve.png", "missing/curve.svg"):
        assert truefit("lr-find", "job.py:task", "--out", out)[0] == 2


def test_a_failed_check_or_run_exits_with_1(truefit):
    code, out, _ = truefit("verify", "job.py:with_batch_norm", "--plan", '{"micro_batch": 2}')
    assert (code, "BatchNorm" in out) == (1, True)
    code, _, err = truefit("fit", "job.py:task", "--memory", "10MB")
    assert (code, "smallest budget" in err) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.py:task"], "no file missing.py"),
        (["job.py"], "FILE.py:NAME"),
        (["job.py:tsak"], "It has task"),
        (["job.py:number"], "not int"),
        (["job.py:needs"], "no arguments"),
        (["job.py:task", "--memory", "lots"], "2GB"),
        (["job.py:task", "--plan", "missing.json"], "missing.json"),
        (["job.py:task", "--plan", '{"micro": 1}'], "no field"),
        (["job.py:task", "--steps", "many"], "--steps"),
    ],
)
def test_bad_input_exits_with_2(truefit, arguments, cause):
    code, _, err = truefit("fit", *arguments)
    assert code == 2
    assert cause in err
    assert "Traceback" not in err
