"""Training rows that are held out too."""

import json
import random

import pytest
from PIL import Image, ImageDraw, ImageFont

from open_r1.cli import main
from tests.support import data, videos
from tests.support.training import rollouts


def diagram(label, size=(800, 600)):
    """All look alike from afar."""
    picture = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(picture)
    pen.polygon([(60, 500), (700, 520), (400, 60)], outline="red", width=2)
    pen.text((380, 300), str(label), fill="black", font=ImageFont.load_default(16))
    return picture


def scene(seed):
    rng, picture = random.Random(seed), Image.new("RGB", (480, 320), "gray")
    for _ in range(5):
        ImageDraw.Draw(picture).circle((rng.randrange(480), rng.randrange(320)), 30, fill=rng.choice(["red", "blue"]))
    return picture


def write(folder, rows):
    """A row is a question, and perhaps a picture with its file's suffix."""
    folder.mkdir()
    records = []
    for number, (question, *pictured) in enumerate(rows):
        records.append(
            {"problem": question, "solution": "3"} | ({"image": f"{number}.{pictured[1]}"} if pictured else {})
        )
        if pictured:
            pictured[0].save(folder / records[-1]["image"], quality=60)
    return data.write_jsonl(folder / "rows.jsonl", records)


@pytest.fixture
def check(capsys):
    def report(training, held_out, *flags):
        assert main(["check", f"--dataset_name={training}", f"--eval_dataset_name={held_out}", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return report


def pairs(report):
    return [(found["row"], found["eval_row"]) for found in report["overlap"]]


@pytest.mark.parametrize("draw", [scene, diagram])
def test_a_row_is_found_by_its_question_and_what_its_picture_shows(check, tmp_path, draw):
    held_out = write(tmp_path / "test", [("Find x.", draw(seed), "png") for seed in range(8)])
    training = [
        ("Find x.", draw(5), "png"),
        (" find  X.\n", draw(2), "jpg"),
        ("Find x.", draw(3).resize((336, 336)), "webp"),
        ("Find x.", draw(7).resize((1600, 1200)), "jpg"),
        ("Find y.", draw(0), "png"),
        ("Find x.", draw(8), "png"),
        ("Find x.", draw(9), "jpg"),
        ("Find x.",),
    ]
    report = check(write(tmp_path / "train", training), held_out)
    assert pairs(report) == [(0, 5), (1, 2), (2, 3), (3, 7)] and "--held_out_overlap skip" in report["refusal"]


def test_text_goes_by_its_question_and_a_clean_split_has_no_refusal(check, tmp_path):
    training, held_out = write(tmp_path / "a", [("1 + 2?",), ("2 + 1?",)]), write(tmp_path / "b", [("2+1?",)])
    assert pairs(check(training, held_out)) == [(1, 0)]
    report = check(training, write(tmp_path / "c", [("0 + 3?",)]))
    assert report["overlap"] == [] and report["refusal"] is None


def test_a_video_that_was_encoded_again_is_found(check, tmp_path):
    def rows(name, clips):
        for number, (seed, size) in enumerate(clips):
            videos.write_clip(tmp_path / f"{name}{number}.mp4", [scene(seed + i // 10).resize(size) for i in range(30)])
        records = [{"video": f"{name}{number}.mp4", "problem": "So?", "solution": "3"} for number in range(len(clips))]
        return data.write_jsonl(tmp_path / f"{name}.jsonl", records)

    assert pairs(check(rows("a", [(10, (240, 160)), (0, (120, 80))]), rows("b", [(0, (240, 160))]))) == [(1, 0)]


def test_levels_go_by_their_seeds(check):
    game = f"--environment={data.ROOT}/examples/catch/game.py:Catch"
    assert pairs(check("seeds:0-9", "seeds:8-20", game)) == [(8, 0), (9, 1)]


def test_a_run_that_would_validate_on_its_training_rows_is_refused(job, no_weights_load, capsys):
    assert job(f"--eval_dataset_name={job.rows}", "--do_eval") == 2
    assert "6 training rows are also among those to validate on" in capsys.readouterr().err
    assert job(f"--eval_dataset_name={job.rows}", "--do_eval", "--held_out_overlap=skip") == 2


def test_skipped_rows_are_not_trained_on_even_after_resuming(job):
    leaked = data.write_jsonl(job.rows.with_name("leaked.jsonl"), data.read_jsonl(job.rows)[1:4])
    flags = f"--eval_dataset_name={leaked}", "--do_eval"
    assert job(*flags, "--held_out_overlap=skip") == 0
    assert job.resume(*flags, "--max_steps=6") == 0
    assert {record["row"] for record in rollouts(job.folder)} == {0, 4, 5}
