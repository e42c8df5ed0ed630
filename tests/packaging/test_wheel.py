"""What a user gets from `pip install` with no extras."""

import re
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.slow  # it builds a wheel

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

# Its arguments are the wheel's folder, and the packages that are to look as if they were not installed.
WITHOUT_EXTRAS = """
import importlib, sys

sys.path.insert(0, sys.argv[1])
sys.modules.update({name: None for name in sys.argv[2:] if name not in sys.modules})
import truefit
from truefit.cli.main import main
from truefit.recipes.digits import load_digits

assert truefit.__file__.startswith(sys.argv[1])
for name in dir(truefit):
    getattr(truefit, name)
importlib.import_module("truefit.recipes.demo")
assert len(load_digits()[0]) == 1440
try:
    truefit.TensorBoard()
except truefit.ConfigError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    with zipfile.ZipFile(next(WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"]))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def installed_with(requirements):
    """The distributions that pip would bring in."""
    found, waiting = set(), [(Requirement(text), "") for text in requirements]
    while waiting:
        requirement, extra = waiting.pop()
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
            for own in {"", *requirement.extras}:
                if (key := (canonicalize_name(requirement.name), own)) not in found:
                    found.add(key)
                    waiting += [(Requirement(text), own) for text in metadata.requires(requirement.name) or ()]
    return {name for name, _ in found}


def test_the_wheel_holds_every_file_of_the_package_and_the_command(unpacked):
    def files_of(folder):
        paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
        return {str(path.relative_to(folder)) for path in paths}

    assert files_of(unpacked / "truefit") == files_of(ROOT / "src/truefit") >= {"recipes/digits.csv.gz", "py.typed"}
    assert "truefit = truefit.cli.main:main" in next(unpacked.glob("*.dist-info/entry_points.txt")).read_text()


def test_every_public_name_and_the_demo_import_with_no_extra(unpacked):
    allowed = installed_with(PROJECT["dependencies"]) | {"truefit"}
    providers = metadata.packages_distributions()
    absent = [name for name, own in providers.items() if not allowed & set(map(canonicalize_name, own))]
    assert {"transformers", "PIL", "torch_geometric", "tensorboard", "pytest"} <= set(absent)
    command = [sys.executable, "-c", WITHOUT_EXTRAS, unpacked, *absent]
    done = subprocess.run(command, cwd=unpacked.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.findall(r'pip install "truefit\[(\w+)\]"', done.stdout) == ["tensorboard"]
