"""`open-r1 report`: what it finds, what it survives and what it samples. test_report_page.py opens it in a browser."""

import json
import random
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from open_r1.cli import main
from open_r1.modeling.weight_files import weights_digest
from open_r1.report import selection
from open_r1.report.evaluations import find_evaluations
from open_r1.report.findings import findings_of
from open_r1.report.reading import completions_of, read_run
from tests.support import data
from tests.support.launching import SMALL_RUN
from tests.support.runs import with_metric, write_evaluation, write_run
from tests.support.videos import write_mixed_rows


def report(*arguments):
    assert main(["report", *map(str, arguments)]) == 0
    return (arguments[0] / "report.html").read_text(encoding="utf-8")


FLAT = {"rewards/accuracy_reward/mean": (0.3, 0.31), "rewards/format_reward/mean": (1, 1)}


def browsed(page):
    return json.loads(re.search('type="application/json">(.*?)</script>', page, re.S)[1])[0]


@pytest.mark.parametrize(
    ("trends", "title", "advice"),
    [
        ({}, None, None),
        ({"rewards/format_reward/mean": (0, 0)}, "A reward stays at 0", "--think_tag"),
        ({"rewards/length_reward/mean": (0, 0)}, None, None),
        ({"entropy": (1, 0.02)}, "Entropy collapsed", "--learning_rate 5e-07"),
        ({"entropy": (1, 0.02), "rewards/accuracy_reward/mean": (0.3, 0.98)}, None, None),
        ({"frac_reward_zero_std": (0.2, 0.9)}, "Most groups have no signal", "--dynamic_sampling"),
        ({"completions/clipped_ratio": (0.1, 0.5)}, "Many answers are cut off", "--max_completion_length 256"),
        ({"completions/clipped_ratio": (0.9, 0.05)}, None, None),
        ({"rewards/accuracy_reward/mean": (0.3, 0.31)}, "The format reward rises", "--reward_weights 1 0.1"),
        (FLAT, "The run is not learning", "higher --learning_rate"),
        (FLAT | {"eval_accuracy": (0.3, 0.5)}, None, None),
        ({"vllm/logprob_gap": (0.01, 0.4)}, "vLLM's log-probs drifted", "--use_vllm false"),
        ({"sampler/logprob_gap": (0.01, 0.4)}, "The sampler's log-probs drifted", "--decoding eager"),
        ({"sampler/logprob_gap": (1e-6, 1e-5)}, None, None),
        ({"vllm/dropped_ratio": (0, 0.03)}, "The importance correction drops", "token_truncate"),
        ({"vllm/dropped_ratio": (0.5, 0.015)}, None, None),
        ({"staleness/effective_sample_size": (1, 0.3)}, "The effective sample size collapsed", "--max_staleness"),
        ({"staleness/effective_sample_size": (0.3, 0.9)}, None, None),
        ({"tools/use_ratio": (0.9, 0.1)}, "Tool use collapsed", "cold start"),
        ({"tools/use_ratio": (0.02, 0.0)}, "The tools are not used", "cold start"),
        ({"tools/use_ratio": (0.9, 0.5), "tools/failure_frequency": (0.6, 0.1)}, None, None),
        ({"tools/failure_frequency": (0.1, 0.4)}, "Many tool calls fail", "--tool_timeout"),
        ({"rewards/accuracy_reward/mean": (0.7, 0), "rewards/format_reward/mean": (1, 1)}, "The reward coll", "latest"),
        ({"reward": (1.5, 0)}, "The reward collapsed", "--learning_rate 5e-07"),
        ({"entropy": (0.5, 8)}, "Entropy exploded", "--learning_rate 5e-07"),
        ({"entropy": (0.02, 0.2)}, None, None),
        ({"grad_norm": (2, 8)}, None, None),
        ({"skipped_update_ratio": (0, 0.1)}, "Some updates were skipped", "--learning_rate"),
    ],
    ids=str,
)
def test_each_fault_is_found_alone_and_a_healthy_run_shows_none(tmp_path, trends, title, advice):
    found = findings_of(read_run(write_run(tmp_path, trends=trends, images=0), "run"))
    assert [own.title.startswith(title) and advice in own.advice for own in found] == [True] * bool(title)


@pytest.mark.parametrize(
    ("metric", "values", "title"),
    [
        ("grad_norm", [0, 2, 0, 0, 3] * 4, None),
        ("grad_norm", [1] * 17 + [30, 40, 90], "The gradient exploded"),
        ("grad_norm", [1] * 10 + [1e4] + [1] * 9, "The gradient exploded"),
        ("grad_norm", [1] * 10 + [None] + [1] * 9, None),
        ("loss", [0] * 19 + [None], "Metrics turned to null"),
        ("entropy", [None] * 20, "Metrics turned to null"),
        ("reward", [1] * 18 + [0] * 2, "The reward collapsed"),
        ("entropy", [2.5] * 12 + [7] * 8, "Entropy exploded"),
        ("reward", [1] * 16 + [0] * 4, "The reward collapsed"),
    ],
)
def test_a_sudden_fault_is_found(tmp_path, metric, values, title):
    run = with_metric(write_run(tmp_path, images=0), metric, values)
    assert [finding.title for finding in findings_of(read_run(run, "run"))] == [title] * bool(title)


def test_noise_is_no_collapse(tmp_path):
    """Four prompts to a step, each solved or not, at a steady accuracy."""
    run, rng = read_run(write_run(tmp_path, steps=50, images=0), "run"), random.Random(0)
    alarms = 0
    for accuracy in [0.3, 0.6] * 100:
        for record in run.metrics:
            record["reward"] = sum(rng.random() < accuracy for _ in range(4)) / 4
        alarms += bool(findings_of(run))
    assert alarms <= 2


def test_rare_hits_are_no_collapse_and_a_noisy_rise_is_learning(tmp_path):
    run, rng = read_run(write_run(tmp_path, steps=24, group_size=8, images=0), "run"), random.Random(0)
    titles = {(0.02, 0.02): [], (0.2, 0.7): []}
    for (first, last), found in [*titles.items()] * 100:
        for step, record in enumerate(run.metrics):
            hits = sum(rng.random() < first + (last - first) * step / 23 for _ in range(8))
            record |= {"reward": hits / 8, "rewards/accuracy_reward/mean": hits / 8, "rewards/format_reward/mean": 1}
        found += [finding.title for finding in findings_of(run)]
    assert "The reward collapsed" not in titles[0.02, 0.02] and len(titles[0.02, 0.02]) >= 70
    assert len(titles[0.2, 0.7]) <= 2


@pytest.mark.parametrize(
    ("opening", "titles"), [([0.15, 0.35, 0.6], []), ([0.6, 0.4, 0.8], ["The run is not learning"])]
)
def test_a_rise_in_the_first_steps_is_learning(tmp_path, opening, titles):
    """As in the quickstart, whose first fifth already averages as much as its last."""
    run = write_run(tmp_path, steps=50, trends=FLAT, images=0)
    with_metric(run, "rewards/accuracy_reward/mean", [*opening, 0.7, 0.9, *[0.5, 0.8, 0.5, 0.7, 0.5] * 9])
    assert [finding.title for finding in findings_of(read_run(run, "run"))] == titles


@pytest.mark.parametrize(("correct", "is_told"), [(60, False), (27, True)])
def test_evaluations_outweigh_a_flat_curve_unless_they_differ_by_chance(tmp_path, capsys, correct, is_told):
    run = write_run(tmp_path / "run", trends=FLAT, images=0, model_name_or_path="org/base")
    write_evaluation(tmp_path / "before", 22, 100, model_name_or_path="org/base")
    (run / "model.safetensors").write_bytes(b"trained")
    write_evaluation(tmp_path / "after", correct, 100, model_name_or_path=str(run), weights=weights_digest(run))
    page = report(run)
    assert "22.0%" in page and f"{correct}.0%" in page
    assert ("is not learning" in page) == ("is not learning" in capsys.readouterr().out) == is_told


def test_half_a_line_a_damaged_one_and_a_moved_image_are_said_and_survived(tmp_path):
    run = write_run(tmp_path / "run")
    for name in ("metrics.jsonl", "rollouts/train.jsonl", "prompts/train.jsonl"):
        first, rest = (run / name).read_bytes().split(b"\n", 1)
        lines = b"\xef\xbb\xbf" + first + b"\r\n\r\n\x00\x00\n" + rest + '{"step": 21, "completion": "é'.encode()[:-1]
        (run / name).write_bytes(lines)
    (run / "images" / "1.png").unlink()
    page = report(run)
    assert page.count("is half written") == page.count("1 damaged line(s)") == 3 and "All 80 rollouts are here" in page
    rows = browsed(page)["rows"]
    assert "1.png does not exist" in rows["1"]["missing"] and rows["2"]["pictures"][0].startswith("data:image/jpeg")


@given(text=st.text() | st.just('x", "completion_ids": [1]'), ids=st.lists(st.integers(0, 99)))
def test_skipping_the_token_ids_changes_nothing_else(tmp_path_factory, text, ids):
    run = tmp_path_factory.mktemp("run")
    record = {"step": 1, "row": 0, "completion": text, "completion_ids": ids, "rewards": {text: 1}}
    (run / "metrics.jsonl").touch()
    (run / "rollouts").mkdir()
    data.write_jsonl(run / "rollouts" / "0.jsonl", [record] * 2)
    (group,) = read_run(run, "").groups
    assert completions_of(group) == [record] * 2 and group.best == {text: 1}


@pytest.mark.parametrize("rows", [3, 300])
def test_a_long_run_is_sampled_within_the_budget_and_says_so(tmp_path, monkeypatch, rows):
    monkeypatch.setattr(selection, "MOST_BYTES", 300_000)
    run = write_run(tmp_path / "run", 400, rows, groups=2, images=0, text=lambda rng: "<b>" * 60)
    content = browsed(report(run))
    shown = sum(len(group["completions"]) for group in content["groups"])
    assert 250_000 > len(selection.script_json(content["groups"])) / 1.2 > 150_000
    assert content["notes"][0].startswith(f"Sampled: {shown} of 3,200 rollouts")
    steps = [group["step"] for group in content["groups"]]
    assert min(steps) < 20 and max(steps) == 400 and any(150 < step < 250 for step in steps)
    assert [own["row"] for own in content["neverSolved"]] == [0] and "0" in content["rows"]


def test_a_real_run_with_embedded_images_validation_and_evaluations(checkpoint, tmp_path):
    data.dataset().save_to_disk(tmp_path / "rows")
    given = [f"--dataset_name={tmp_path}/rows", "--max_completion_length=4"]
    training = [
        *SMALL_RUN,
        "--max_steps=2",
        "--per_device_train_batch_size=2",
        "--eval_strategy=steps",
        "--eval_steps=1",
    ]
    training += [f"--eval_dataset_name={tmp_path}/rows", "--held_out_overlap=keep", f"--output_dir={tmp_path}/run"]
    assert main(["grpo", f"--model_name_or_path={checkpoint()}", *training, *given]) == 0
    for name, model in (("before", checkpoint()), ("run/test", tmp_path / "run"), ("other", checkpoint("qwen3_vl"))):
        assert main(["eval", *given, f"--model_name_or_path={model}", f"--output_dir={tmp_path / name}"]) == 0
    page = report(tmp_path / "run")
    labels = re.findall('<td class="name"><b>(.*?)</b>', page)
    assert labels == ["before", "run/validation/step-1", "run/validation/step-2", "run/test"]
    low, high = json.loads((tmp_path / "before" / "results.json").read_text())["interval"]
    assert f"{low:.1%} to {high:.1%}" in page
    assert "<b>other</b>" in report(tmp_path / "run", "--evaluations", tmp_path / "other")
    for title in ("token_reward", "Validation accuracy", "Loss", "KL", "Entropy", "Learning rate", "Completion length"):
        assert f"<b>{title}</b>" in page
    assert "Groups with no signal" in page and "time went" in page and "://" not in page

    def pictures(page):
        return [len(row["pictures"]) for _, row in sorted(browsed(page)["rows"].items())]

    assert pictures(page) == [1, 0, 2, 1]
    shutil.move(tmp_path / "rows", tmp_path / "moved")
    assert pictures(report(tmp_path / "run")) == [0] * 4
    assert pictures(report(tmp_path / "run", "--dataset_name", tmp_path / "moved")) == [1, 0, 2, 1]


@pytest.mark.parametrize("command", ["grpo", "sft"])
def test_video_rows_and_a_trainer_without_rollouts(checkpoint, tmp_path, command):
    given = [f"--dataset_name={write_mixed_rows(tmp_path / 'data')[0]}", f"--model_name_or_path={checkpoint()}"]
    given += ["--max_frames=2", "--per_device_train_batch_size=4", "--max_steps=1", "--logging_steps=1"]
    assert main([command, *given, *SMALL_RUN * (command == "grpo"), f"--output_dir={tmp_path}/run"]) == 0
    page = report(tmp_path / "run")
    if command == "grpo":
        assert len(browsed(page)["rows"]["1"]["pictures"]) == 4
    else:
        assert "Token accuracy" in page and "Rollouts" not in page


def test_version_1_evaluations_stay_with_their_own_run(tmp_path):
    """Both runs were trained into outputs/run, and the first was then moved."""
    for name, correct, model in (("old", 2, "/cluster/outputs/run"), ("run", 9, "outputs/run")):
        run = write_run(tmp_path / name, images=0, output_dir="outputs/run", model_name_or_path="org/base")
        write_evaluation(run / "eval", correct, model_name_or_path=model)
        write_evaluation(run / "base", 1, model_name_or_path="org/base")
    for name in ("old", "run"):
        found = find_evaluations([read_run(tmp_path / name, name)], [])
        assert [one.label for one in found if one.run == 0] == [f"{name}/eval"]


def test_a_merged_best_model_is_its_runs_at_the_best_step(job, tmp_path):
    flags = [
        "--eval_strategy=steps",
        "--eval_steps=2",
        f"--eval_dataset_name={job.held_out}",
        "--load_best_model_at_end",
    ]
    assert job(*flags, "--metric_for_best_model=accuracy", "--use_peft") == 0  # no later step is better
    assert main(["merge", f"--model_name_or_path={job.folder}", f"--output_dir={tmp_path}/merged"]) == 0
    assert job.evaluate(tmp_path / "scores", tmp_path / "merged") == 0
    (found,) = (one for one in find_evaluations([read_run(job.folder, "run")], []) if not one.is_validation)
    assert (found.label, found.run, found.step) == ("scores (step 2)", 0, 2)


def test_a_run_that_has_only_started(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 1}')
    assert "Too few steps" in report(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{0}", "Did you mean {0}/run?"),
        ("{0}/run --evaluations {0}/run", "holds no results.json"),
        ("{0}/run --output {0}/run", "cannot be written"),
    ],
)
def test_a_mistake_is_named(tmp_path, capsys, arguments, message):
    write_run(tmp_path / "run", steps=1, images=0)
    assert main(["report", *arguments.format(tmp_path).split()]) == 2
    assert message.format(tmp_path) in capsys.readouterr().err
