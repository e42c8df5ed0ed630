"""Prints what `make test-floors` installs: each dependency at its declared floor, and what the tests need."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
extras = [each for name, group in project["optional-dependencies"].items() if name != "dev" for each in group]
pins = dict(each.split(">=") for each in project["dependencies"] + extras)
del pins["torch"], pins["safetensors"]  # constraints.txt pins the one, and transformers asks for more of the other
print(*(f"{name}=={floor}" for name, floor in pins.items()), "hypothesis", "peft", "playwright", "pytest", sep="\n")
