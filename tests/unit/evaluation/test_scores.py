"""A score is of all its rows and by the run's own metric, and a finished one is never lost."""

import csv
import io
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from open_r1.cli import main
from open_r1.evaluation.predictions import majority_is_right, meaning
from open_r1.evaluation.results import save
from open_r1.evaluation.score import Score
from tests.support import data
from tests.support.evaluations import predictions, regraded, results


def always_right(completions, **columns):
    return [1.0] * len(completions)


RIGHT = f"--reward_funcs={__name__}:always_right"


def compared(capsys, *folders, style="markdown"):
    capsys.readouterr()
    assert main(["compare", *map(str, folders), f"--format={style}"]) == 0
    return capsys.readouterr().out


def test_a_bad_row_counts_as_wrong_wherever_the_score_is(evaluate, tmp_path, capsys):
    whole = evaluate("whole", RIGHT, "--num_generations=2")
    (tmp_path / "data" / "3-0.png").unlink()
    folder = evaluate("out", RIGHT, "--num_generations=2")
    summed, out = results(folder), capsys.readouterr().out
    assert [summed[key] for key in ("score", "correct", "total", "failed_rows", "left_out")] == [0.8, 4, 5, 1, 0]
    assert summed["rewards"]["always_right"] == summed["pass_at_k"]["2"] == 0.8
    assert "1 bad rows counted as wrong" in out and "3-0.png" in predictions(folder)[3]["not_asked"]
    assert "bad rows counted as wrong" in compared(capsys, whole, folder)
    line = list(csv.DictReader(io.StringIO(compared(capsys, whole, folder, style="csv"))))[1]
    assert (line["score"], line["failed"], line["lost"]) == ("0.8", "1", "1")
    assert main(["regrade", str(folder), RIGHT]) == 0 and "80.0% (4 of 5)" in capsys.readouterr().out


def test_over_long_rows_count_as_wrong_in_their_tasks(evaluate, tmp_path):
    rows = [{"problem": "Why? " * n, "solution": "1", "task": task} for n in (1, 200, 200) for task in "ab"]
    file = data.write_jsonl(tmp_path / "long.jsonl", rows)
    summed = results(evaluate("out", RIGHT, "--dataset_name", file, "--max_prompt_length=300"))
    assert [summed["score"], summed["task_mean_score"]] == pytest.approx([1 / 3, 1 / 3])
    assert {task: totals["total"] for task, totals in summed["by_task"].items()} == {"a": 3, "b": 3}


def test_rows_that_are_left_out_on_request_show_beside_the_score(grpo, evaluate, tmp_path, capsys):
    assert grpo("--max_steps=1") == 0
    (tmp_path / "data" / "3-0.png").unlink()
    flags = [RIGHT, "--leave_out_bad_rows", "--model_name_or_path", tmp_path / "run"]
    folder = evaluate("run/eval", *flags)
    assert [results(folder)[key] for key in ("score", "total", "failed_rows", "left_out")] == [1, 4, 0, 1]
    assert "1 bad rows left out" in capsys.readouterr().out
    assert "1 bad row left out" in (tmp_path / "run/README.md").read_text()
    counted = evaluate("counted", RIGHT, "--model_name_or_path", tmp_path / "run")
    for table in (compared(capsys, folder, counted), compared(capsys, counted, folder)):
        assert "| bad rows counted as wrong | left out |" in table and "(4/4)" in table and "(4/5)" in table
    assert main(["report", str(tmp_path / "run"), f"--table={tmp_path / 'table.csv'}"]) == 0
    lines = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert {(line["failed"], line["left_out"]) for line in lines} == {("0", "1"), ("1", "0")}


def test_validation_counts_a_bad_row_as_wrong(grpo, rows_file, tmp_path):
    (tmp_path / "data" / "3-0.png").unlink()
    assert (
        grpo(
            "--max_steps=1",
            "--eval_dataset_name",
            rows_file,
            "--held_out_overlap=keep",
            "--eval_strategy=steps",
            "--eval_steps=1",
        )
        == 0
    )
    assert results(tmp_path / "run/validation/step-1")["total"] == 5
    assert "bad rows counted as wrong 1" in (tmp_path / "run/README.md").read_text()


def test_other_work_in_a_used_folder_keeps_the_finished_evaluation(checkpoint, evaluate, rows_file, tmp_path):
    folder = evaluate("out")
    first = (folder / "predictions.jsonl").read_bytes()
    evaluate("out", "--batch_size=2")
    assert not list(folder.glob("earlier-*"))

    fewer = data.write_jsonl(tmp_path / "data/fewer.jsonl", data.read_jsonl(rows_file)[:2])
    evaluate("out", "--dataset_name", fewer)
    evaluate("out", "--dataset_name", fewer, "--model_name_or_path", checkpoint("qwen2_5_vl"))
    assert main(["regrade", str(folder), "--reward_funcs=anls", f"--output_dir={folder}"]) == 0
    evaluate("out", "--question_template", "think", "direct")
    kept = [results(folder / f"earlier-{number}") for number in range(1, 5)]
    assert [(one["total"], one["metric"]) for one in kept] == [(5, "accuracy"), *[(2, "accuracy")] * 2, (2, "anls")]
    assert kept[0]["weights"] == kept[1]["weights"] != kept[2]["weights"]
    assert (folder / "earlier-1/predictions.jsonl").read_bytes() == first


def test_another_judges_verdicts_do_not_replace_the_first(tmp_path):
    graded = predictions(regraded(tmp_path / "first", [{"completion": "1", "solution": 1}]))
    for judge in "aab":
        save(tmp_path, graded, {"weights": "0", "judge_model": judge}, keeps_other=True)
    assert [results(folder)["judge_model"] for folder in tmp_path.glob("earlier-*")] == ["a"]


def test_the_best_score_is_of_the_rows_that_a_resumed_run_validates_on(grpo, rows_file, tmp_path):
    flags = ["--eval_strategy=steps", "--eval_steps=1", "--save_steps=1", "--reward_funcs=anls"]
    flags += ["--metric_for_best_model=eval_score", "--allow_unpaid_answers"]

    def best_step(file, steps):
        assert (
            grpo(
                *flags,
                "--eval_dataset_name",
                file,
                "--held_out_overlap=keep",
                f"--max_steps={steps}",
                "--resume_from_checkpoint=auto",
            )
            == 0
        )
        return json.loads((tmp_path / f"run/checkpoint-{steps}/trainer_state.json").read_text())["best_global_step"]

    other = shutil.copyfile(rows_file, tmp_path / "data/val.jsonl")
    assert [best_step(rows_file, 1), best_step(rows_file, 2), best_step(other, 3)] == [1, 1, 3]


def test_generate_keeps_other_answers(checkpoint, tmp_path):
    given = [
        "generate",
        f"--model_name_or_path={checkpoint()}",
        "--max_completion_length=2",
        f"--output_dir={tmp_path}",
    ]
    assert [main([*given, f"--question={question}"]) for question in ("Who?", "Who?", "Why?")] == [0] * 3
    files = [tmp_path / "answers.jsonl", *tmp_path.glob("earlier-*/answers.jsonl")]
    assert [data.read_jsonl(file)[0]["question"] for file in files] == ["Why?", "Who?"]


@pytest.mark.parametrize("is_released", [False, True])
def test_a_run_is_scored_by_the_mean_of_its_own_metric(checkpoint, grpo, evaluate, tmp_path, capsys, is_released):
    assert grpo("--max_steps=1", "--reward_funcs", "anls", "format", "--allow_unpaid_answers") == 0
    run, flags = tmp_path / "run", ["--max_completion_length=12", "--question_template={question}"]
    if is_released:  # format version 2 has no `metric`. A manifest knows its files' sizes
        text = (run / "prompt_settings.json").read_text()
        (run / "prompt_settings.json").write_text(text.replace('"metric": "anls"', '"metric": null  '))
    rows = [{"problem": f"Row {row}?", "solution": "x"} for row in range(4)]
    flags += ["--dataset_name", data.write_jsonl(tmp_path / "rows.jsonl", rows), "--model_name_or_path", run]
    answers = [p["answer"] for p in predictions(evaluate("first", *flags))]
    near = [row | {"solution": f"{answer or ''}q"} for row, answer in zip(rows, answers, strict=True)]
    data.write_jsonl(tmp_path / "rows.jsonl", near)

    summed = results(evaluate("run/eval", *flags))
    mean = sum(p["rewards"]["anls_reward"] for p in predictions(run / "eval")) / 4
    assert summed["metric"] == "anls" and summed["score"] == pytest.approx(mean) and 0 < mean < summed["accuracy"]
    assert f"anls {mean:.1%} (the mean of 4 rows)" in capsys.readouterr().out
    assert f"anls {mean:.1%}" in (run / "README.md").read_text()
    assert Score.of_results({key: value for key, value in summed.items() if key != "score"}).value == summed["score"]
    assert main(["report", str(run)]) == 0 and f"<b>{mean:.1%}</b>" in (run / "report.html").read_text()

    evaluate("both", *flags, checkpoint())  # a baseline gets the run's metric
    assert "| anls " in (table := capsys.readouterr().out) and f"{mean:.1%} (4 rows)" in table


def test_a_grounding_run_is_scored_by_its_metric_on_boxes_alone(checkpoint, evaluate, rows_file, tmp_path, capsys):
    models = [shutil.copytree(checkpoint(), tmp_path / metric) for metric in ("iou_1000", "vqa")]
    for model in models:
        (model / "prompt_settings.json").write_text(json.dumps({"metric": model.name}))
    assert results(evaluate("questions", "--model_name_or_path", models[0]))["reward_funcs"] == ["accuracy"]
    boxes = [row | {"solution": [1, 1, 9, 9]} for row in data.read_jsonl(rows_file)[:1]]
    flags = ["--dataset_name", data.write_jsonl(tmp_path / "data/boxes.jsonl", boxes), "--model_name_or_path"]
    assert results(evaluate("boxes", *flags, models[0]))["reward_funcs"] == ["iou_1000"]
    evaluate("both", *flags, *models, status=2)
    assert "trained with iou_1000 and vqa" in capsys.readouterr().err


def test_unscored_rows_do_not_stop_a_comparison(tmp_path, capsys):
    one = regraded(tmp_path / "one", [{"completion": text, "solution": 1} for text in "112"])
    other = shutil.copytree(one, tmp_path / "other")
    data.write_jsonl(other / "predictions.jsonl", [*predictions(one)[:2], predictions(one)[2] | {"correct": None}])
    line = list(csv.DictReader(io.StringIO(compared(capsys, one, other, style="csv"))))[1]
    assert (line["total"], line["left_out"], line["change"]) == ("2", "1", "0.0")


def unsure_of_3(completions, **columns):
    return [{"1": 1.0, "2": 0.0}.get(completion[0]["content"]) for completion in completions]


def test_an_unscored_sample_is_neither_right_nor_wrong(tmp_path):
    record = {"completion": "1", "solution": 1, "samples": [{"completion": text} for text in "3312"]}
    file = data.write_jsonl(tmp_path / "saved.jsonl", [record])
    assert main(["regrade", str(file), f"--reward_funcs={__name__}:unsure_of_3", f"--output_dir={tmp_path}"]) == 0
    summed = results(tmp_path)
    assert summed["pass_at_k"] == {"1": 0.5, "2": 1, "4": None} and summed["majority_accuracy"] == 1


def test_flags_choose_the_tag_and_the_order_of_boxes(evaluate):
    summed = results(evaluate("out", "--think_tag=thinking", "--box_order=yx"))
    assert "<thinking>" in summed["prompt"] and summed["box_order"] == "yx"


SQUARES = ["(x+1)^2", "x^2+2x+1", "(1+x)(x+1)"]
OPTIONS = "Which?\nA. red\nB. blue"


@pytest.mark.parametrize(
    ("solution", "answers", "is_right"),
    [
        ("(x+1)^2", ["x+5", "x+5", *SQUARES], True),
        ("x+5", ["x+5", "5+x", *SQUARES], False),
        ("x+5", ["x+5", "x+5", r"\sin 2x", r"2\sin x \cos x", r"\sin(2x)"], False),
        ("x+5", ["x+5", "x+5", r"\sin 2x", r"2\sin x", r"\sin^2 x"], True),
        ("2", ["2", "2", r"\log 2", r"\log(2)", r"\log{2}"], False),
        ("y=2x", ["y=2x", "y=2x", "y=x+1", "y = 1 + x", "y=(x+1)"], False),
        ("2", ["2", "2", "1/2", "0.5", r"\frac{2}{4}"], False),
        ("2", ["2", "2", *(str(10**30 + n) for n in range(3))], True),
        ("B", ["B", "blue", "A", "red", "(A)"], False),
    ],
)
def test_equal_answers_vote_together(tmp_path, solution, answers, is_right):
    samples = [{"completion": f"<answer>{answer}</answer>"} for answer in answers]
    record = {"completion": "", "question": OPTIONS * (solution == "B"), "solution": solution, "samples": samples}
    assert results(regraded(tmp_path / "out", [record]))["majority_accuracy"] == is_right


def test_a_vote_reads_each_answer_once(monkeypatch):
    read = []
    monkeypatch.setattr(
        "open_r1.evaluation.predictions.meaning", lambda answer, *about: read.append(answer) or meaning(answer, *about)
    )
    samples = [{"answer": f"x+{n % 50}", "correct": False} for n in range(64)]
    assert not majority_is_right({"solution": "x", "rewards": {"accuracy_reward": 0}, "samples": samples})
    assert len(read) == 50


@given(
    st.text("xy019^+-/()=,{}! ", max_size=30) | st.text(max_size=30), st.sampled_from(["3", "B", "x+1", "red", "1, 2"])
)
def test_any_answer_has_a_meaning(answer, solution):
    assert len({meaning(answer, solution), meaning(answer, solution)}) == 1
