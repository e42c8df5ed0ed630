"""The manual's code runs, its links lead somewhere, and its reference is complete."""

import inspect
import json
import re

import pytest
import torch
import typer
import yaml

import truefit
from tests.manual.pages import PAGES, ROOT, blocks_of, run_page, run_python
from tests.manual.preludes import names_for
from tests.support import assert_same_state
from truefit.cli import doctor
from truefit.cli.main import app

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
REFERENCE = (ROOT / "docs/reference.md").read_text("utf-8")
ON_TWO_RANKS = ("devices", "pretraining")  # as under torchrun, since each launch of workers takes seconds


@every_page
def test_the_code_runs(page, tmp_path, on_ranks):
    for language, text in blocks_of(page, "json", "yaml"):
        json.JSONDecoder().raw_decode(text.strip()) if language == "json" else yaml.safe_load(text)
    if page.stem in ON_TWO_RANKS:
        on_ranks(truefit.Plan(replicas=2), lambda: run_page(page, tmp_path))
    else:
        run_page(page, tmp_path)


def test_the_two_programs_of_the_transformers_guide_learn_the_same(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, models = ROOT / "docs/transformers.md", []
    for _, code in blocks_of(page, "python"):
        run_python(page, code, names := names_for(page))
        models.append(names["model"].cpu())
    before, after = models
    assert_same_state(after, before, 1e-7)
    assert not torch.allclose(after.classifier.weight, names_for(page)["model"].classifier.weight, atol=1e-5)


@every_page
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], path


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text("utf-8")] == []


def test_the_reference_has_every_public_name():
    modules = [getattr(truefit, name) for name in dir(truefit) if name not in truefit.__all__]
    names = [name for module in (truefit, *modules) for name in module.__all__]
    assert [name for name in names if f"`{name}`" not in REFERENCE] == []


@pytest.mark.parametrize("cls", [truefit.Task, truefit.Trainer, truefit.Engine, truefit.Plan])
def test_the_reference_has_every_argument(cls):
    section = REFERENCE.partition(f"## {cls.__name__}\n")[2].partition("\n## ")[0]
    names = inspect.signature(cls).parameters.keys() - {"recipe"}  # which Task.of sets
    assert [name for name in names if not re.search(rf"\b{name}\b", section)] == []


def test_the_reference_has_every_command_with_its_options():
    for name, command in typer.main.get_command(app).commands.items():
        row = next(line for line in REFERENCE.splitlines() if line.startswith(f"| `truefit {name}"))
        options = {option for parameter in command.params for option in parameter.opts if option.startswith("--")}
        if name == "doctor":
            options = set(re.findall(r"--[\w-]+", doctor.parser().format_usage()))
        assert set(re.findall(r"--[\w-]+", row)) == options
