"""The page in a real browser, with no network."""

import shutil
from contextlib import contextmanager

import pytest
from torch import nn

from tests.report.runs import fail_at, scored_task
from tests.support import fit, mlp, plain_loop
from truefit import Plan
from truefit.training.run_report.page import write_report

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(BROWSER is None, reason="there is no chromium or google-chrome on PATH"),
]


@pytest.fixture(scope="module")
def opened():
    from playwright.sync_api import sync_playwright

    @contextmanager
    def open_report(run_dir, width=1280):
        address, requests, errors = write_report(run_dir).as_uri(), [], []
        with browser.new_page(viewport={"width": width, "height": 900}, offline=True) as page:
            page.on("request", lambda request: requests.append(request.url))
            page.on("console", lambda message: errors.append(message.text))
            page.on("pageerror", errors.append)
            page.goto(address)
            yield page
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert (requests, errors) == ([address], [])

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=BROWSER) as browser:
        yield open_report


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("resumed")
    for steps in (5, 12):
        fit(scored_task(), Plan(micro_batch=3), max_steps=steps, memory="100GB", run_dir=run_dir)
    return run_dir


def chart(page, title):
    return page.locator("figure", has=page.get_by_role("heading", name=title, exact=True))


def centre(element):
    box = element.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


@pytest.mark.parametrize("width", [1280, 375])
def test_it_shows_the_whole_run(opened, resumed, width):
    with opened(resumed, width) as page:
        titles = [
            "Loss",
            "Validation accuracy",
            "Gradient norm",
            "Memory",
            "Learning rate",
            "Speed: time for an update",
        ]
        assert page.locator("figure h2").all_inner_texts() == titles
        assert all(part in page.inner_text("header") for part in ("Finished", "211 parameters", "1 restart"))
        assert all(
            part in page.inner_text("#plan") for part in ("Micro-batches of 3 rows", "activations and temporaries")
        )
        assert "1, 2, 4, 6, 8" in page.inner_text("#checks")
        assert page.locator("#starts td:nth-child(2)").all_inner_texts() == ["1–5", "6–12"]
        assert "of 100.00 GB" in page.inner_text("#summary")
        memory = chart(page, "Memory")
        assert centre(memory.locator("polyline.limit"))[1] < centre(memory.locator("polyline.first"))[1]


def test_the_curve_is_that_of_a_plain_loop_by_its_own_axis(opened, resumed):
    losses = plain_loop(scored_task(), 3)[1]
    with opened(resumed) as page:
        loss = chart(page, "Loss")
        levels = [float(text) for text in loss.locator(".level").all_text_contents()]
        heights = [centre(line)[1] for line in loss.locator(".grid").all()]
        slope = (heights[-1] - heights[0]) / (levels[-1] - levels[0])
        dots = [centre(dot) for dot in loss.locator("circle.first").all()]
        assert [y for _, y in dots] == pytest.approx([heights[0] + slope * (v - levels[0]) for v in losses], abs=1)
        assert centre(loss.locator(".mark.restart"))[0] == pytest.approx(dots[4][0], abs=1)
        assert not loss.locator("output").is_visible()
        page.mouse.move(*dots[6])
        assert f"training {losses[6]:.4g} at step 7" in loss.locator("output").inner_text()


def test_the_users_text_stays_text(opened, tmp_path):
    text = "</title></script>\"'><img src=x onerror=alert(1)>&amp; é猫" + "w" * 150
    model = type(text, (nn.Sequential,), {})(*mlp())
    run_dir = tmp_path / "<b>&lt;run"
    fail_at(6, run_dir, ValueError(f"{text}\ud800"), scored_task(model, text), max_epochs=2)
    with opened(run_dir) as page:
        assert (page.inner_text("h1"), page.title()) == (run_dir.name, f"{run_dir.name} · truefit")
        for place in ("header", ".notice", "#summary", "#charts", "#validation"):
            assert text in page.inner_text(place)
        chart(page, f"Validation {text}").locator(".plot").hover()
        assert text in page.inner_text(".pointed output")
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
