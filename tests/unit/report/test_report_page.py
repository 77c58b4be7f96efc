"""The report in headless Chromium."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from open_r1.cli import main
from open_r1.data.turns import Turn, save_images
from tests.support import data
from tests.support.runs import write_run
from tests.support.training import rollouts

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = "</script><!--<script><img src=x onerror=\"document.title='ran'\"><b id=made>&amp;</b> {{ 7 * 7 }} \u2028$x$"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@pytest.fixture(scope="module")
def opened():
    """Opens the runs' report offline, and fails on any error or request."""

    @contextmanager
    def opening(*runs):
        assert main(["report", *map(str, runs)]) == 0
        page, faults = browser.new_page(offline=True), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
        page.goto((runs[0] / "report.html").as_uri())
        yield page
        page.close()
        assert not faults

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])
        yield opening


def shown(page):
    return [" ".join(own.split()[1:6:4]) for own in page.locator(".group > div").all_inner_texts()]


def test_a_rollouts_turns_are_shown_as_text_with_their_crops(opened, tmp_path):
    run = write_run(tmp_path, steps=6, trends={"tools/use_ratio": (0.9, 0), "tools/failure_frequency": (0, 0.1)})
    turns = [
        Turn("assistant", ("Let me look.",)),
        Turn("tool", (data.picture((90, 30)), MARKUP), MARKUP),
        Turn("tool", ("{'error': 'empty'}",), "zoom", is_error=True),
        Turn("assistant", ("3",)),
    ]
    records = [one | {"completion": "3", "turns": [turn.record() for turn in turns]} for one in rollouts(run)]
    save_images(records, run / "rollouts")
    data.write_jsonl(run / "rollouts" / "train.jsonl", records)
    with opened(run) as page:
        first = page.locator(".completion").first
        assert first.locator(".text").all_text_contents() == ["Let me look.", MARKUP, "{'error': 'empty'}", "3"]
        assert first.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 90
        assert first.locator(".error").count() == 1 and page.locator("#made").count() == 0
        assert "Tool use collapsed" in page.inner_text(".finding") and "Tool errors" in page.inner_text(".plots")
        page.fill("[name=text]", "'error'")
        assert len(shown(page)) == 6


def test_browsing(opened, tmp_path):
    with opened(write_run(tmp_path)) as page:
        assert page.locator(".plots svg").count() == 12 and page.locator(".finding").count() == 0
        assert shown(page)[:2] == ["20 4", "19 3"] and len(shown(page)) == 10  # each a step and a row
        assert (
            page.locator(".group img").first.evaluate("image => image.decode().then(() => image.naturalWidth)") == 320
        )
        cells = page.locator(".completion").first.locator("td").all_inner_texts()
        assert cells == ["<think></think><answer>3</answer>", "3", "1", "1", "+0.50"]
        page.click("#more")
        assert len(shown(page)) == 20 and page.locator("#more").is_hidden()

        page.fill("[name=firstStep]", "4")
        page.fill("[name=lastStep]", "8")
        assert len(shown(page)) == 5
        page.fill("[name=least]", "1")
        assert shown(page) == ["8 2", "7 1"] and page.locator(".faded").count() == 6
        page.click("#clear")
        page.fill("[name=text]", "QUESTION 3")
        assert shown(page) == ["19 3", "14 3", "9 3", "4 3"]
        page.fill("[name=text]", "<answer>3")
        assert page.inner_text("#count").startswith("12 groups")

        page.locator(".group .link").first.click()
        assert shown(page) == ["5 4", "10 4", "15 4", "20 4"]
        assert "from 0.00 at step 5 to 0.75 at step 20" in page.inner_text("#history")
        page.click("#never-solved summary")
        assert page.inner_text("#never-solved summary").startswith("1 of 5 rows never solved")
        page.click("#never-solved .link")
        assert shown(page) == ["1 0", "6 0", "11 0", "16 0"]


def test_markup_stays_text_and_runs_stand_side_by_side(opened, tmp_path):
    first = write_run(tmp_path / "<i id=made>a", text=lambda rng: MARKUP + "\ud83d", model_name_or_path=MARKUP)
    second = write_run(tmp_path / "b", steps=9, trends={"entropy": (1, 0), f"rewards/{MARKUP}/mean": (0, 1)}, beta=0)
    rows = [{"row": row, "question": MARKUP, "solution": MARKUP, "images": [{"path": MARKUP}]} for row in range(5)]
    data.write_jsonl(first / "prompts" / "train.jsonl", rows)
    with opened(first, second) as page:
        assert page.locator("#made").count() == 0 and page.title() == "<i id=made>a, b · open-r1"
        assert page.locator(".question").first.text_content() == MARKUP
        assert MARKUP in page.locator(".completion .text").first.text_content()
        assert [own.locator(".finding").count() for own in page.locator(".run").all()] == [0, 1]
        assert page.locator(".differs code").all_inner_texts() == ["--beta", "--model_name_or_path"]
        page.select_option("[name=run]", "b")
        assert shown(page)[0] == "9 3"
