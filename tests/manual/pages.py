"""The manual's pages, and running the code on them."""

import re
import shlex
import sys
import tomllib
from contextlib import chdir, nullcontext, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.manual.preludes import names_for
from truefit.cli.main import main
from truefit.core.arguments import parse_memory
from truefit.memory import gauge

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# What would take minutes is cut down. Nothing else on a page is changed, but for its budgets.
SMALLER = {
    "max_epochs=300": "max_epochs=1",
    "sequences(4096)": "sequences(64)",
    "replicas=4": "replicas=2",
    "devices=4": "devices=2",
    "(3, 3, 3, 3)": "(1, 1)",
    "models.ViT(": "models.ViT(image_size=8, patch_size=4, hidden_size=12, mlp_size=8, num_layers=2, ",
    "assert_parity(ConvNet())": "assert_parity(ConvNet(), steps=3)",
}
NOT_RUN = ("demo", "doctor")  # they have tests of their own


def blocks_of(page, *languages):
    """The code, after as many empty lines as put it at its place in a traceback."""
    text = page.read_text("utf-8")
    return [
        (match[1], "\n" * text.count("\n", 0, match.start(2)) + match[2])
        for match in re.finditer(r"^```(\w*)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
        if match[1] in languages
    ]


def run_page(page, folder):
    """Its blocks share their names, and run in order."""
    (folder / "train.py").write_text("from tests.manual.preludes import tiny_task as task")
    with chdir(folder), mock.patch.object(sys, "path", list(sys.path)):
        names = names_for(page)
        for language, code in blocks_of(page, "python", "sh", "console"):
            if language == "python":
                run_python(page, code, names)
            else:
                for line in code.replace("\\\n", " ").splitlines():
                    if language == "sh" or line.startswith("$ "):
                        run_command(shlex.split(above_this_process(line.removeprefix("$ ")), comments=True))


def run_python(page, code, names):
    for large, small in SMALLER.items():
        code = code.replace(large, small)
    # Generating C++ takes seconds for each graph.
    with torch.compiler.set_stance("default", force_backend="aot_eager") if "compile=True" in code else nullcontext():
        exec(compile(above_this_process(code), page, "exec"), names)


def above_this_process(code):
    """A budget counts from what the tests already hold."""
    held = gauge.used(torch.device("cpu"))
    return re.sub(r"\b[\d.]+[MG]B\b", lambda size: str(held + parse_memory(size[0])), code)


def run_command(words):
    """Runs truefit's own. Of the others, it checks that what they name is there."""
    match words:
        case ["truefit", *arguments, ">", name]:
            with Path(name).open("w") as file, redirect_stdout(file):
                run_command(["truefit", *arguments])
        case ["truefit", command, *_]:
            with (
                mock.patch.object(sys, "argv", words + ["--help"] * (command in NOT_RUN)),
                pytest.raises(SystemExit) as end,
            ):
                main()
            assert end.value.code == 0, words
        case ["python", script, *options] if script.startswith(("examples/", "benchmarks/")):
            source = (ROOT / script).read_text()
            assert all(option in source for option in options if option.startswith("--")), words
        case ["make", target]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["pip", "install", wanted] if "[" in wanted:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert set(re.search(r"\[(.*)\]", wanted)[1].split(",")) <= set(extras)
