"""`open-r1 generate` gives the answers of `open-r1 eval`."""

import json
from pathlib import Path

import pytest

from open_r1.cli import main
from tests.support import data

TRAINED_WITH = ['--question_template=Say ```\n"it" | {question}', "--system_prompt=Be brief.", "--max_steps=2"]


def test_a_question_and_a_file_are_asked_as_in_training(job, tmp_path, generate):
    assert job(*TRAINED_WITH, "--max_pixels=1600", "--save_strategy=no") == 0
    assert (
        main(["eval", f"--model_name_or_path={job.folder}", f"--dataset_name={job.rows}", f"--output_dir={tmp_path}"])
        == 0
    )
    expected = [row["completion"] for row in data.read_jsonl(tmp_path / "predictions.jsonl")]
    assert len(set(expected)) > 1
    assert generate(job.folder, "--question=Row 2?", "--image", job.rows.parent / "2-0.png") == expected[2].strip()

    rows = [
        {"id": f"q{n}", "image": row["image"], "question": row["problem"]}
        for n, row in enumerate(data.read_jsonl(job.rows))
    ]
    file = data.write_jsonl(job.rows.with_name("questions.jsonl"), [*rows, {"image": "gone.png", "question": "So?"}])
    printed = [json.loads(line) for line in generate(job.folder, f"--dataset_name={file}").split("\n")]
    assert [(row["id"], row["completion"]) for row in printed] == [(f"q{n}", text) for n, text in enumerate(expected)]
    assert printed[2]["question"] == "Row 2?" and "shadowed_columns" not in printed[2]
    said = generate(job.folder, f"--dataset_name={file}", f"--output_dir={tmp_path}/out", "--num_generations=2")
    written = data.read_jsonl(tmp_path / "out/answers.jsonl")
    assert [len(row.pop("samples")) for row in written] == [2] * 6 and written == printed and "1 rows skipped" in said


def test_it_runs_a_models_tools(caller, tmp_path, generate):
    file = data.write_r1v_file(tmp_path, data.ONE_IMAGE_EACH)
    flags = ["--tools=zoom", "--max_completion_length=200", "--num_generations=4"]
    rows = [json.loads(line) for line in generate(caller(), f"--dataset_name={file}", *flags).split("\n")]
    assert any(turn["images"] == 1 for row in rows for sample in row["samples"] for turn in sample["turns"])
    assert "[tool]" in generate(caller(), "--question=So?", "--image", tmp_path / "0-0.png", *flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give a --question"),
        ("--question=So? --dataset_name=train.jsonl", "--dataset_name does not go with --question"),
        ("--dataset_name=train.jsonl --image 0-0.png", "--image needs --question"),
        ("--question=So? --image gone.png", "--image gone.png does not exist"),
        ("--question=So? --image train.jsonl", "train.jsonl"),
        ("--question=", "its question is empty"),
        ("--question=So? --task=charts", "has no settings of its own"),
        ("--dataset_name=answers.jsonl --output_dir=.", "is the data"),
        ("--question=So? --output_dir=.", "was not written by open-r1 generate"),
    ],
)
def test_mistakes_are_refused(checkpoint, no_weights_load, tmp_path, monkeypatch, generate, flags, message):
    monkeypatch.chdir(tmp_path)
    Path("answers.jsonl").write_text(Path(data.write_r1v_file(tmp_path, [[(56, 56)]])).read_text())
    assert message in generate(checkpoint(), *flags.split(), status=2)
