"""Rows past a stated limit are reported, and the others train."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from open_r1.cli import main
from open_r1.data import limits
from open_r1.data.chats import Template
from open_r1.runs.saved_model import find_checkpoint
from tests.support import data
from tests.support.checkpoints import SHARED_FAMILIES

SOUND = [json.dumps({"problem": f"{row} [[?", "solution": "1"}) for row in range(9)]
EXCESSES = {
    "its question has 5,000,000 characters": json.dumps({"problem": "word " * 1_000_000, "solution": "1"}),
    "its solution has 1,000,001": json.dumps({"problem": "?", "solution": "1" * 1_000_001}),
    "nested more than 100 levels": '{"problem": "?", "solution": "1", "x": ' + "[" * 2000 + "]" * 2000 + "}",
    "it is nested more than 100": '{"problem": "?", "solution": ' + '{"a": ' * 500 + "1" + "}" * 501,
    "more than 4,300 digits": '{"problem": "?", "solution": ' + "9" * 5000 + "}",
}


def checked(file, capsys):
    assert main(["check", f"--dataset_name={file}", "--json"]) == 0
    return json.loads(capsys.readouterr().out.splitlines()[-1])


@pytest.mark.parametrize("reason", EXCESSES)
@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
def test_a_row_past_a_limit_is_reported_by_itself(tmp_path, capsys, reason, suffix):
    lines = [SOUND[0], EXCESSES[reason], *SOUND[1:]]
    (file := tmp_path / f"rows{suffix}").write_text("\n".join(lines) if suffix == ".jsonl" else f"[{','.join(lines)}]")
    report = checked(file, capsys)
    ((row, given_reason),) = [(problem["row"], problem["reason"]) for problem in report["problems"]]
    assert report["rows"] == 9 and row == 1 and reason in given_reason


@pytest.mark.parametrize("column", ["problem", "solution", "options", "image", "messages"])
@pytest.mark.parametrize(
    "cell", ["9" * 5000, "[" * 2000 + "]" * 2000, "[" * 400 + "]" * 400, f"[{'9' * 5000}]"], ids=len
)
def test_such_things_in_a_cells_text_cost_at_most_that_row(tmp_path, capsys, column, cell):
    odd = json.dumps({"problem": "?", "solution": "A", "options": ["a", "b"], column: cell})
    (file := tmp_path / "rows.jsonl").write_text("\n".join([odd, *SOUND]))
    assert checked(file, capsys)["rows"] >= 9


@pytest.mark.parametrize("value", ["[" * 5000 + "]" * 5000, "9" * 5000], ids=len)
@pytest.mark.parametrize("suffix", [".json", ".yaml"])
def test_a_config_past_a_limit_is_refused(tmp_path, capsys, value, suffix):
    (file := tmp_path / f"config{suffix}").write_text(f'{{"beta": {value}}}')
    assert main(["check", f"--config={file}"]) == 2 and "Cannot parse" in capsys.readouterr().err


@given(st.lists(st.tuples(st.text('[]{}"\\a'), st.sampled_from([0, 99, 100, 3000])), min_size=2, max_size=4))
def test_pruning_changes_only_the_rows_that_are_too_deep(rows):
    texts = ["[" * (depth + 1) + json.dumps(text) + "]" * (depth + 1) for text, depth in rows]
    parsed = json.loads(limits.pruned(f"[{','.join(texts)}]"))
    for (_, depth), text, value in zip(rows, texts, parsed, strict=True):
        assert limits.excess(value) if depth >= limits.MAX_NESTING else value == json.loads(text)


@pytest.fixture
def short_context(job, tmp_path):
    job.model = shutil.copytree(job.model, tmp_path / "short")
    config = json.loads((job.model / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 200
    (job.model / "config.json").write_text(json.dumps(config))
    sizes = [[(56, 56)], [], [(448, 448)], [], [], []]
    job.rows = data.write_r1v_file(tmp_path / "long", sizes, lambda row: {"problem": "? " * 200} if row == 1 else {})
    return job


@pytest.mark.parametrize("command", ["grpo", "sft", "eval"])
def test_a_prompt_beyond_the_context_is_reported_with_no_flag(short_context, capsys, command):
    job = short_context
    job.command = command
    assert (job.evaluate(job.folder, job.model) if command == "eval" else job("--max_steps=1")) == 0
    file = job.folder / "skipped_rows.jsonl"
    skipped = job.read("results.json")["skipped_rows"] if command == "eval" else data.read_jsonl(file)
    assert [row["row"] for row in skipped] == [1, 2] and "the model's context holds 200" in skipped[0]["reason"]
    assert "To keep them all, shorten them or lower --max_pixels" in capsys.readouterr().err


@pytest.mark.parametrize("family", SHARED_FAMILIES)
def test_a_prompt_that_surely_fits_does(checkpoint, family):
    encoder = find_checkpoint(checkpoint(family)).encoder()
    for sizes in data.MIXED_SIZES if encoder.placeholder_ids else [[]]:
        prompt = Template().ask([{"role": "user", "content": "é猫?" * 9}], {"image": len(sizes)}, False, {})
        encoder.context_length = encoder.length(prompt, sizes)
        assert not encoder.surely_fits(prompt, sizes, [])
        encoder.context_length = 32_768
        assert encoder.surely_fits(prompt, sizes, [])
