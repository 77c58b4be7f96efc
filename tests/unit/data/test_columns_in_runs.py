"""What runs do with passages, segments and sources that have lost their images."""

import json

import pytest

from open_r1.cli import main
from open_r1.data.options import DataOptions
from open_r1.data.splits import Split
from open_r1.data.videos import VideoSegment
from tests.support import data, videos
from tests.support.jobs import write_rows


def questions(job):
    return {record["question"] for record in data.read_jsonl(job.folder / "prompts" / "train.jsonl")}


@pytest.fixture
def hinted(job):
    write_rows(job.rows.parent, lambda row: {"hint": "Look left."})
    return job


@pytest.mark.parametrize("command", ["grpo", "sft"])
def test_a_vision_model_is_not_trained_blind(job, capsys, no_weights_load, command):
    job.command = command
    data.write_jsonl(job.rows, [{"problem": "What is in the picture?", "solution": "2"}] * 4)
    assert job() == 2 and "--image_column none" in capsys.readouterr().err


def test_the_summary_accounts_for_every_column(hinted, capsys):
    assert hinted("--max_steps=1") == 0
    said = "shown to the model: image, problem, hint; graded against: solution; neither: chosen, rejected"
    assert said in capsys.readouterr().err
    assert hinted.read()["summary"]["columns"][0]["neither"] == ["chosen", "rejected"]


def test_the_student_is_not_shown_its_teachers_column(hinted):
    hinted.command = "distill"
    assert hinted("--max_steps=1", "--teacher_hint={hint}") == 0
    assert {question[:3] for question in questions(hinted)} == {"Row"}


def test_a_run_that_records_no_layouts_resumes_with_its_own_prompts(hinted, capsys):
    assert hinted("--layout_version=1", "--max_steps=2") == 0
    for file in hinted.folder.rglob("*.json"):
        content = json.loads(file.read_text())
        if isinstance(content, dict) and content.get("settings", content).pop("layout_version", None):
            file.write_text(json.dumps(content))
    assert hinted.resume(step=2) == 0
    assert {question[:3] for question in questions(hinted)} == {"Row"} and hinted.read()["layout_version"] == 1
    assert hinted.resume("--layout_version=2", "--max_steps=6") == 2 and "rows' content" in capsys.readouterr().err


def test_segments_passages_and_system_messages_last_through_a_runs_records(job, tmp_path):
    clip = videos.write_clip(job.rows.parent / "clip.mp4", videos.numbered(40, (56, 56)))
    row = {"video": "clip.mp4", "problem": "Q", "solution": "2", "hint": "P", "system": "Say it in one word."}
    data.write_jsonl(job.rows, [row | {"start": start, "end": start + 1} for start in (0, 2)])
    assert job("--max_steps=1") == 0
    assert job.evaluate(tmp_path / "scored") == 0
    assert len({one["image_digest"] for one in data.read_jsonl(tmp_path / "scored" / "predictions.jsonl")}) == 2

    file, end = job.folder / "rollouts" / "train.jsonl", job.read()["summary"]["sampling"]["eos_token_id"][0]
    right = {"completion": "2", "completion_ids": [end], "rewards": {"accuracy": 1}}
    data.write_jsonl(file, [rollout | right for rollout in data.read_jsonl(file)])
    assert main(["sft-data", str(job.folder), f"--output_dir={tmp_path}/sft"]) == 0
    written, original = (list(DataOptions(str(at)).examples(Split(), False)) for at in (tmp_path / "sft", job.rows))
    assert [example.prompt for example in written] == [example.prompt for example in original]
    assert [example.videos for example in written] == [(VideoSegment(clip, 0, 1),), (VideoSegment(clip, 2, 3),)]
