"""The report in headless Chromium."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from open_r1.cli import main
from open_r1.data.turns import Turn, save_images
from tests.support import data
from tests.support.runs import with_metric, write_evaluation, write_run, write_scored_run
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


def is_in_view(page, selector):
    """Whether the element is what is seen at its own place."""
    return page.locator(selector).first.evaluate(
        "one => { const box = one.getBoundingClientRect();"
        "return one.contains(document.elementFromPoint(box.x + 5, box.y + box.height / 2)) }"
    )


def chart(page, title):
    return page.locator(f'svg[aria-label="{title}"]')


def place_of(svg, step):
    """Where a step stands on the screen, going by the axis's labels."""
    svg.evaluate("one => one.scrollIntoView({block: 'center'})")
    labels = svg.locator('text[text-anchor="middle"]').all()
    (first, start), (last, end) = ((int(one.text_content()), one.bounding_box()) for one in (labels[0], labels[-1]))
    left, right = (box["x"] + box["width"] / 2 for box in (start, end))
    return left + (step - first) / (last - first) * (right - left), start["y"] - 60


def cells(page, selector):
    return [
        [" ".join(text.split()) for text in row.locator("td").all_inner_texts()] for row in page.locator(selector).all()
    ]


def test_a_curve_gives_raw_values_zooms_and_leads_to_its_rollouts(opened, tmp_path):
    first = with_metric(write_run(tmp_path / "a", steps=40), "entropy", [0.7] * 16 + [0.56] + [0.7] * 23)
    second = with_metric(write_run(tmp_path / "b", steps=30), "entropy", [0.9] * 17 + [None] + [0.9] * 12)
    with opened(first, second) as page:
        for svg in page.locator("svg.live").all():
            page.mouse.move(*place_of(svg, 17))
            assert page.inner_text("#tooltip").startswith("Step 17")
        page.mouse.move(*place_of(entropy := chart(page, "Entropy"), 17))
        assert page.inner_text("#tooltip").split() == ["Step", "17", "a", "0.56", "b", "0.9"]
        page.mouse.move(*place_of(entropy, 18))
        assert page.inner_text("#tooltip").split()[-2:] == ["b", "null"]

        page.mouse.move(*place_of(entropy, 14.5))
        page.mouse.down()
        page.mouse.move(*place_of(entropy, 18.5))
        page.mouse.up()
        assert chart(page, "Loss").locator('text[text-anchor="middle"]').all_text_contents() == [
            *map(str, range(14, 20))
        ]
        page.mouse.click(place_of(entropy, 17)[0], entropy.bounding_box()["y"] + 15)  # near the upper curve
        assert shown(page) == ["17 1"] and page.input_value("[name=run]") == "b" and is_in_view(page, ".group b")
        page.go_back()
        assert len(shown(page)) == 10 and page.input_value("[name=firstStep]") == ""
        page.click("#unzoom")
        assert entropy.locator('text[text-anchor="middle"]').last.text_content() == "40"


def test_the_view_is_in_the_address(opened, tmp_path):
    runs = write_run(tmp_path / "a"), write_run(tmp_path / "b & c", steps=12)
    (tmp_path / "other.html").write_text("Elsewhere")
    with opened(*runs) as page:

        def view():
            controls = [page.input_value(f"[name={name}]") for name in ("run", "firstStep", "text", "reward")]
            return controls, page.is_checked("[name=smooth]"), page.inner_text("#count"), shown(page)

        page.uncheck("[name=smooth]")
        page.select_option("[name=run]", "b & c")
        page.select_option("[name=reward]", "format_reward")
        page.fill("[name=firstStep]", "9")
        page.fill("[name=text]", "R>3<")
        page.click("nav a[href='#settings']")
        expected, address = view(), page.url
        assert expected[:2] == (["b & c", "9", "R>3<", "format_reward"], False) and expected[3] == [
            "12 1",
            "10 4",
            "9 3",
        ]
        page.reload()
        assert view() == expected
        page.goto((tmp_path / "other.html").as_uri())
        page.go_back()
        assert view() == expected
        page.goto((tmp_path / "other.html").as_uri())
        page.goto(address)
        assert view() == expected and is_in_view(page, "#settings h2")


def test_equal_curves_both_show_and_the_legend_stays(opened, tmp_path):
    with opened(write_run(tmp_path / "a", seed=1), write_run(tmp_path / "b", seed=2)) as page:
        lines = chart(page, "Entropy").locator(".line")
        under, over = (
            {name: one.get_attribute(f"stroke-{name}") for name in ("width", "dasharray")} for one in lines.all()
        )
        assert float(under["width"]) > float(over["width"]) and over["dasharray"] and not under["dasharray"]
        marks = chart(page, "Entropy").locator("path[transform]").all()
        assert len({one.get_attribute("d") for one in marks}) == 2
        assert len({one.get_attribute("transform") for one in marks}) == len(marks)
        page.locator("svg.live").last.scroll_into_view_if_needed()
        assert page.evaluate("scrollY") > 300 and is_in_view(page, "#legend [data-run='1']")
        page.uncheck("#legend [data-run='1'] input")
        assert lines.count() == 1
        page.check("#legend [data-run='1'] input")
        page.check("[name=means]")
        page.mouse.move(*place_of(chart(page, "Entropy"), 1))
        assert " ".join(page.inner_text("#tooltip").split()) == "Step 1 a, b (2 seeds) 1 ± 0"


def test_faults_and_a_short_run_are_not_green(opened, tmp_path):
    faults = {"reward": [1] * 12 + [0] * 8, "entropy": [1] * 15 + [9] * 5, "grad_norm": [1] * 15 + [500] * 5}
    faults["loss"] = [0] * 15 + [None] * 5
    runs = [with_metric(write_run(tmp_path / name, images=0), name, values) for name, values in faults.items()]
    with opened(*runs, write_run(tmp_path / "short", steps=3), write_run(tmp_path / "sound")) as page:
        titles = ["The reward collapsed.", "Entropy exploded.", "The gradient exploded.", "Metrics turned to null."]
        assert page.locator(".finding b").all_inner_texts() == titles
        assert [one.locator(".healthy").count() for one in page.locator(".run").all()] == [0] * 5 + [1]
        assert "Too few steps" in page.locator(".run").nth(4).inner_text()


def test_evaluations_follow_their_weights_to_another_place(opened, tmp_path):
    run = write_scored_run(tmp_path / "cluster/run", {10: 7, 2: 4}, seed=0)
    write_scored_run(tmp_path / "cluster/run1", {10: 8}, seed=1)
    write_evaluation(
        run.parent / "after",
        9,
        model_name_or_path=str(run),
        weights="run-10",
        skipped_rows=[{"row": 10}, {"row": 11}],
        question_template="direct",
        max_pixels=65536,
        max_completion_length=512,
    )
    write_evaluation(run / "base", 2, model_name_or_path="org/base", weights="start")
    write_evaluation(run / "larger", 5, model_name_or_path="org/larger", weights="larger")
    write_evaluation(run / "stale", 5, model_name_or_path=str(run), weights="overwritten")
    moved = shutil.move(run.parent, tmp_path / "laptop")
    with opened(moved / "run", moved / "run1") as page:
        assert [(row[0], row[1], row[4], row[-1]) for row in cells(page, "#evaluations tr:has(td)")] == [
            ("run/base baseline", "org/base", "20.0% 2 of 10", "0"),
            ("run/larger baseline", "org/larger", "50.0% 5 of 10", "0"),
            ("run/eval/checkpoint-2 run", "run/checkpoint-2, step 2", "40.0% 4 of 10", "0"),
            ("after (step 10) run", "cluster/run, step 10", "90.0% 9 of 10", "2"),
            ("run*/eval/checkpoint-10 (2 seeds)", "", "75.0% ± 7.1", "0"),
            ("run/eval/checkpoint-10 run", "run/checkpoint-10, step 10", "70.0% 7 of 10", "0"),
            ("run1/eval/checkpoint-10 run1", "run1/checkpoint-10, step 10", "80.0% 8 of 10", "0"),
        ]
        assert "template direct; max_pixels 65536" in page.inner_text("#evaluations")
        assert not page.locator("#evaluations .value").evaluate_all("v => v.some(e => e.scrollHeight > e.clientHeight)")
        assert "run/stale is left out" in page.inner_text(".run")
        page.mouse.move(*place_of(chart(page, "Accuracy of the checkpoints"), 0))
        assert page.inner_text("#tooltip").split()[:4] == ["Step", "0", "run", "20%"]
        with page.expect_download() as download:
            page.click("a[download='table.tex']")
        assert r"75.0\% $\pm$ 7.1" in download.value.path().read_text()


def test_every_setting_can_be_read(opened, tmp_path):
    long = "{question} " + "word " * 500 + "end"
    with opened(write_run(tmp_path / "run", question_template=long, seed=0, top_p=0.9, min_p=None)) as page:
        main = dict(cells(page, "#settings > .card:not(details) tr"))
        assert (main["--question_template"], main["--seed"]) == (long, "0")
        assert "format_reward" in main["--reward_funcs"]
        page.click("#other-settings summary")
        assert cells(page, "#other-settings tr") == [["--min_p", "unset"], ["--top_p", "0.9"]]


def test_a_rollouts_turns_are_shown_as_text_with_their_crops(opened, tmp_path):
    trends = {"tools/use_ratio": (0.9, 0), "tools/failure_frequency": (0, 0.1)}
    run = write_run(tmp_path / "run", steps=6, trends=trends)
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


def test_an_episode_is_replayed_move_by_move(opened, tmp_path):
    run = write_run(tmp_path / "run", steps=6)

    def turns(is_won):
        return [
            Turn("user", ("Start", data.picture((90, 30)))),
            Turn("assistant", ("left",), reward=0.0, is_cut_off=True),
            Turn("user", (data.picture((60, 30)),)),
            Turn("assistant", ("up",), reward=2.5, success=is_won),
        ]

    records = [
        one | {"completion": "up", "turns": [turn.record() for turn in turns(one["row"] > 1)]} for one in rollouts(run)
    ]
    save_images(records, run / "rollouts")
    data.write_jsonl(run / "rollouts" / "train.jsonl", records)
    with opened(run) as page:
        page.fill("[name=row]", "2")
        moves = page.locator(".completion").first.locator(".move")
        assert [" ".join(text.split()) for text in moves.all_inner_texts()] == [
            "move 1 Start left reward 0 · at --max_turn_length",
            "move 2 up reward 2.5 · won",
        ]
        assert moves.locator("img").evaluate_all("all => all.map((image) => image.naturalWidth)") == [90, 60]
        assert "2 of 5 rows never solved no episode was won" in page.inner_text("#never-solved summary")


def test_browsing(opened, tmp_path):
    with opened(write_run(tmp_path / "run")) as page:
        assert page.locator(".plots svg.live").count() == 12 and page.locator(".finding").count() == 0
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
        page.fill("[name=question]", "QUESTION 3")
        assert shown(page) == ["19 3", "14 3", "9 3", "4 3"] and page.inner_text(".question mark") == "Question 3"
        page.click("#clear")
        page.fill("[name=text]", "question")
        assert page.inner_text("#count").startswith("0 completions")
        page.fill("[name=text]", "<answer>3")
        assert page.inner_text("#count").startswith("24 completions in 12 groups")
        assert set(page.locator("mark").all_inner_texts()) == {"<answer>3"} and not page.locator(".faded mark").count()

        page.locator(".group .link").first.click()
        assert shown(page) == ["5 4", "10 4", "15 4", "20 4"]
        assert "from 0.00 at step 5 to 0.75 at step 20" in page.inner_text("#history")
        page.click("#never-solved summary")
        assert page.inner_text("#never-solved summary").startswith("1 of 5 rows never solved")
        page.click("#never-solved .link")
        assert shown(page) == ["1 0", "6 0", "11 0", "16 0"]
        assert "tried 16 times, in 4 groups, and never solved" in page.inner_text("#history")
        assert is_in_view(page, "#history") and is_in_view(page, ".group b")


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
        assert page.locator(".differs code").all_inner_texts() == ["--model_name_or_path", "--reward_funcs", "--beta"]
        page.select_option("[name=run]", "b")
        assert shown(page)[0] == "9 3"
