"""`open-r1 filter`."""

import base64
import io
import shutil

import pytest
from datasets import Dataset

from open_r1.cli import main
from open_r1.data.images import load_image
from open_r1.data.options import DataOptions
from open_r1.data.splits import Split
from open_r1.evaluation.answering import Answerer
from open_r1.evaluation.predictions import Reply
from tests.support import data, videos

PASSES = (0, 1, 2, 3, 4)  # of four samples, by row


def jsonl(folder):
    return data.write_r1v_file(folder, [[(56, 56)]] * 5, lambda row: {"level": row}), {}


def embedded_images(folder):
    Dataset.from_list(data.rows([[(56, 56)]] * 5)).to_parquet(folder / "train.parquet")
    return str(folder / "train.parquet"), {}


def own_column_names(folder):
    rows = [{"frage": f"Was {row}?", "antwort": row, "hint": f"Hinweis {row}."} for row in range(5)]
    return data.write_jsonl(folder / "rows.jsonl", rows), {"question_column": "frage", "solution_column": "antwort"}


def numbered_options(folder):
    """Only the first row shows that the options count from 0."""
    rows = [
        {"question": f"Which {row}?", "choices": ["red", "green", "blue"], "answer": min(row, 1)} for row in range(5)
    ]
    return data.write_jsonl(folder / "rows.jsonl", rows), {}


def decimal_commas(folder):
    (folder / "rows.csv").write_text("question;answer\n" + "".join(f"Half {row}?;{row},5\n" for row in range(5)))
    return str(folder / "rows.csv"), {}


def images_by_index(folder):
    data.picture((56, 56)).save(png := io.BytesIO(), "PNG")
    images = [base64.b64encode(png.getvalue()).decode(), *"0000"]
    lines = "".join(f"{row}\tRow {row}?\t{row + 2}\t{image}\n" for row, image in enumerate(images))
    (folder / "rows.tsv").write_text(f"index\tquestion\tanswer\timage\n{lines}")
    return str(folder / "rows.tsv"), {}


def clips(folder):
    videos.write_clip(folder / "clip.mp4", videos.numbered(40, (56, 56)))
    rows = [
        {"video": "clip.mp4", "start": row / 2, "end": 4, "problem": "So?", "solution": row + 2} for row in range(5)
    ]
    return data.write_jsonl(folder / "rows.jsonl", rows), {}


def a_mix(folder):
    data.write_r1v_file(folder / "a", [[(56, 56)]] * 3)
    data.write_jsonl(folder / "b.jsonl", [{"q": f"Sum {row}?", "solution": row + 2} for row in range(2)])
    entries = "- {json_path: a, task: look}\n- {json_path: b.jsonl, question_column: q, question_template: direct}\n"
    (folder / "mix.yaml").write_text(f"datasets:\n{entries}tasks:\n  look: {{system_prompt: Look.}}\n")
    return str(folder / "mix.yaml"), {}


def seen(name, **columns):
    examples = DataOptions(dataset_name=name, **columns).examples(Split(), needs_solution=True)
    return [
        (
            one.prompt,
            one.solution,
            one.task,
            one.videos,
            [load_image(i).tobytes() for i in one.images],
            one.columns.get("level"),
        )
        for one in examples
    ]


@pytest.fixture
def evaluated(checkpoint, tmp_path, monkeypatch):
    def replies(self, row, tokens):
        said = [row.example.solution if sample <= PASSES[row.example.place.row] else "99" for sample in range(5)]
        return [Reply(text if "<" in str(text) else f"<answer>{text}</answer>", tokens[0], False) for text in said]

    def evaluate(write, samples=4):
        (tmp_path / "source").mkdir()
        name, columns = write(tmp_path / "source")
        flags = [f"--dataset_name={name}", *(f"--{flag}={value}" for flag, value in columns.items())]
        flags += [f"--model_name_or_path={checkpoint()}", f"--num_generations={samples}", "--max_completion_length=1"]
        flags += ["--dataset_split=train"] if write is a_mix else []
        if samples:
            monkeypatch.setattr(Answerer, "_replies", replies)
        assert main(["eval", *flags, f"--output_dir={tmp_path / 'eval'}"]) == 0
        return name, columns

    return evaluate


@pytest.fixture
def filtered(tmp_path):
    return lambda *flags: main(["filter", str(tmp_path / "eval"), f"--output_dir={tmp_path / 'kept'}", *flags])


@pytest.mark.parametrize(
    "write", [jsonl, embedded_images, own_column_names, numbered_options, decimal_commas, images_by_index, clips, a_mix]
)
def test_the_kept_rows_are_read_as_they_were_with_no_flags(evaluated, filtered, tmp_path, capsys, write):
    name, columns = evaluated(write)
    assert filtered() == 0
    assert "Wrote 3 of 5 rows" in (said := capsys.readouterr().out) and "1 too hard, 1 too easy" in said
    assert seen(str(tmp_path / "kept")) == seen(name, **columns)[1:4]


def test_both_ends_of_the_range_are_kept_and_embedded_images_are_copied(evaluated, filtered, tmp_path):
    name, _ = evaluated(embedded_images)
    expected = seen(name)[2:]
    assert filtered("--min_pass_rate=0.5", "--max_pass_rate=1") == 0
    shutil.rmtree(tmp_path / "source")
    assert seen(str(tmp_path / "kept")) == expected


def test_changed_data_an_empty_result_and_a_used_folder_are_refused(evaluated, filtered, tmp_path, capsys):
    name, _ = evaluated(jsonl)
    assert filtered("--min_pass_rate=0.3", "--max_pass_rate=0.4") == 2 and "3 too easy" in capsys.readouterr().err
    assert filtered("--min_pass_rate=50") == 2 and "shares from 0 to 1" in capsys.readouterr().err
    assert filtered(f"--output_dir={tmp_path / 'source'}") == 2 and "is not empty" in capsys.readouterr().err
    data.write_jsonl(tmp_path / name, data.read_jsonl(name)[::-1])
    assert filtered() == 2 and "Row 1 of" in capsys.readouterr().err and not (tmp_path / "kept").exists()


def test_an_evaluation_without_samples_is_refused(evaluated, filtered, capsys):
    evaluated(jsonl, samples=0)
    assert filtered() == 2 and "--num_generations" in capsys.readouterr().err
