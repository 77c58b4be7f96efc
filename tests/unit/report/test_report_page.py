"""The report in headless Chromium."""

import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from open_r1.cli import main
from open_r1.data.turns import Turn, save_images
from tests.support import data
from tests.support.launching import SMALL_RUN, environment_with
from tests.support.runs import with_metric, write_evaluation, write_run, write_scored_run
from tests.support.training import rollouts
from tests.support.videos import write_mixed_rows

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = "</script><!--<script><img src=x onerror=\"document.title='ran'\"><b id=made>&amp;</b> {{ 7 * 7 }} \u2028$x$"
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@pytest.fixture(scope="module")
def opened():
    """Opens the runs' report offline, and fails on any error or request."""

    @contextmanager
    def opening(*runs, is_built=False, **device):
        assert is_built or main(["report", *map(str, runs)]) == 0
        page, faults = browser.new_page(offline=True, **device), []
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


def zoom(page, svg, first, last):
    page.mouse.move(*place_of(svg, first))
    page.mouse.down()
    page.mouse.move(*place_of(svg, last))
    page.mouse.up()


def top_of(locator):
    return locator.evaluate("one => one.getBoundingClientRect().top")


def test_a_click_on_a_bold_line_opens_its_own_run(opened, tmp_path):
    rng = random.Random(0)
    runs = [
        with_metric(write_run(tmp_path / name, steps=48, images=0), "entropy", [rng.gauss(mean, 1) for _ in range(48)])
        for name, mean in (("a", 5), ("b", 6))
    ]
    on_the_line = """(line, share) => {
        line.ownerSVGElement.scrollIntoView({block: 'center'});
        const {x, y} = line.getPointAtLength(share * line.getTotalLength()).matrixTransform(line.getScreenCTM());
        return [x, y] }"""
    with opened(*runs) as page:
        for place in range(16):
            for line, name in zip(chart(page, "Entropy").locator(".line").all(), "ab", strict=True):
                page.mouse.click(*line.evaluate(on_the_line, place / 15))
                assert page.input_value("[name=run]") == name


def test_the_menu_stays_above_the_legend(opened, tmp_path):
    with opened(*(write_scored_run(tmp_path / name, {10: 7}) for name in "ab")) as page:
        for part in ("evaluations", "rollouts", "curves", "evaluations"):
            page.click(f"nav a[href='#{part}']", timeout=2000)
            assert all(is_in_view(page, f"nav a >> nth={link}") for link in range(4))
            assert is_in_view(page, f"#{part} h2")


def test_chance_hits_are_no_collapse_and_the_run_is_told_that_it_does_not_learn(opened, tmp_path):
    run, hits = write_run(tmp_path / "run", steps=12, group_size=16, images=0), [0, 2, 1, 0, 1] + [0] * 7
    for name in ("reward", "rewards/accuracy_reward/mean"):
        with_metric(run, name, [count / 16 for count in hits])
    with opened(with_metric(run, "rewards/format_reward/mean", [1] * 12)) as page:
        assert page.locator(".finding b").all_inner_texts() == ["The run is not learning."]


def test_rows_never_solved_name_the_reward_that_decided(opened, tmp_path):
    run = write_run(tmp_path / "run", images=0)
    records = [one | {"rewards": one["rewards"] | {"reward": 0.88}} for one in rollouts(run)]
    data.write_jsonl(run / "rollouts" / "train.jsonl", records)
    with opened(run) as page:
        assert page.inner_text("#never-solved summary").endswith("no completion got 0.5 from accuracy_reward")


def test_the_shares_of_time_are_those_of_the_steps_shown(opened, tmp_path):
    run = with_metric(write_run(tmp_path / "run", images=0), "seconds/sampling", [2] * 10 + [18] * 10)
    with opened(run) as page:
        assert page.locator(".shares .key").all_inner_texts() == ["sampling 83%", "update 17%"]
        zoom(page, chart(page, "Entropy"), 2, 8)
        assert page.locator(".shares .key").all_inner_texts() == ["sampling 50%", "update 50%"]


def test_back_from_a_row_returns_to_the_same_place_in_the_list(opened, tmp_path):
    with opened(write_run(tmp_path / "run", steps=40)) as page:
        page.click("#more")
        page.click("#more")
        link = page.locator(".group .link").nth(24)
        link.evaluate("one => one.scrollIntoView({block: 'center'})")
        before, top = shown(page), top_of(link)
        link.click()
        assert len(shown(page)) == 8
        page.go_back()
        page.wait_for_function("[...document.images].every((image) => image.complete)")
        assert shown(page) == before and len(before) == 30 and top_of(link) == pytest.approx(top, abs=2)


def test_the_address_opens_where_the_reader_was(opened, tmp_path):
    (tmp_path / "other.html").write_text("Elsewhere")
    with opened(write_run(tmp_path / "run", steps=40)) as page:
        page.mouse.click(*place_of(chart(page, "Entropy"), 17))
        assert is_in_view(page, ".group b")
        zoom(page, chart(page, "Loss"), 10, 20)
        address, top = page.evaluate("location.href"), top_of(chart(page, "Loss"))  # `page.url` lags behind
        page.goto((tmp_path / "other.html").as_uri())
        page.goto(address)
        assert top_of(chart(page, "Loss")) == pytest.approx(top, abs=2) and page.is_visible("#unzoom")


@pytest.mark.parametrize("device", [{"viewport": {"width": 1280, "height": 800}}, PHONE], ids=["laptop", "phone"])
def test_every_score_and_heading_is_on_the_screen(opened, tmp_path, device):
    run = write_scored_run(tmp_path / "qwen2.5-vl-3b-geometry-seed0", {100: 7, 200: 8})
    limits = {"question_template": "direct", "max_pixels": 401408, "max_completion_length": 512}
    write_evaluation(
        run / "base", 2, tasks=["charts", "maps"], model_name_or_path="Qwen/Qwen2.5-VL-3B-Instruct", **limits
    )
    write_evaluation(run / "other", 3, 20, sources=["/data/mathvista_testmini.jsonl"], model_name_or_path="org/base")
    with opened(run, **device) as page:
        assert page.locator("#results").count() == 1
        beyond = "all => all.filter((one) => one.getBoundingClientRect().right > innerWidth).length"
        assert page.locator(".scores th, .scores td, .group td").evaluate_all(beyond) == 0
        assert not page.locator(".card, html").evaluate_all("all => all.some((e) => e.scrollWidth > e.clientWidth)")
        assert page.locator("#evaluations .score b", has_text="70.0%").is_visible()


def test_a_tap_reads_a_value_and_a_second_opens_its_rollouts(opened, tmp_path):
    with opened(with_metric(write_run(tmp_path / "run"), "entropy", [0.7] * 20), **PHONE) as page:
        page.touchscreen.tap(*(place := place_of(chart(page, "Entropy"), 10)))
        assert page.is_visible("#tooltip") and page.inner_text("#tooltip").split() == ["Step", "10", "run", "0.7"]
        page.touchscreen.tap(*place)
        assert shown(page) == ["10 4"] and page.is_hidden("#tooltip")


def test_a_watched_page_follows_its_run_and_keeps_its_view(opened, tmp_path):
    run, later = write_run(tmp_path / "run", steps=6), write_run(tmp_path / "later", steps=9)
    command = [sys.executable, "-m", "open_r1", "report", str(run), "--watch", "--watch_seconds=0.5"]
    with subprocess.Popen(command, env=environment_with(), stdout=subprocess.PIPE, text=True) as watching:
        try:
            while not (run / "report.html").exists():
                assert watching.poll() is None
                time.sleep(0.1)
            with opened(run, is_built=True) as page:
                page.evaluate("view.set({row: 3})")
                for name in ("rollouts/train.jsonl", "metrics.jsonl"):
                    (later / name).replace(run / name)
                page.wait_for_selector(".run :text('step 9 of')")
                page.wait_for_selector("#history :text('Row 3 was tried 8 times')")
        finally:
            watching.send_signal(signal.SIGINT)
        assert "The report is in" in watching.stdout.read() and watching.wait() == 0
    assert "<body>" in (run / "report.html").read_text()


def test_a_real_run_with_turns_video_tasks_validation_and_rows_tried_again(opened, checkpoint, tmp_path):
    file = Path(write_mixed_rows(tmp_path / "data")[0])
    rows = [row | {"task": ("odd", "even")[number % 2]} for number, row in enumerate(data.read_jsonl(file))]
    given = [f"--model_name_or_path={checkpoint()}", f"--dataset_name={data.write_jsonl(file, rows)}", *SMALL_RUN]
    given += [f"--output_dir={tmp_path / 'run'}", f"--per_device_train_batch_size={len(rows)}", "--max_steps=3"]
    given += ["--environment=tests.support.turns:Pictures", "--max_turns=2", "--max_turn_length=3"]
    given += ["--max_completion_length=400", "--reward_funcs", "accuracy", "tests.support.training:token_reward"]
    given += [f"--eval_dataset_name={file}", "--held_out_overlap=keep", "--eval_strategy=steps", "--eval_steps=1"]
    assert main(["grpo", *given]) == 0
    filmed = next(number for number, row in enumerate(rows) if row.get("video"))
    with opened(tmp_path / "run") as page:
        titles = page.locator("figcaption b").all_inner_texts()
        assert titles.count("odd") == titles.count("even") == 2  # in training, and held out
        names = [row[0] for row in cells(page, "#evaluations tr:has(td)")]
        assert [name for name in names if "validation" in name] == [f"run/validation/step-{step}" for step in (1, 3)]
        assert names.count("odd") == 2
        page.fill("[name=row]", str(filmed))
        assert "was tried 12 times, in 3 groups" in page.inner_text("#history")
        assert page.locator(".bars div").count() == 3 and shown(page) == [f"{step} {filmed}" for step in (1, 2, 3)]
        widths = "all => Promise.all(all.map((image) => image.decode().then(() => image.naturalWidth)))"
        for pictures in (".pictures img", ".turn.observed img"):
            assert min(page.locator(pictures).evaluate_all(widths)) > 0
