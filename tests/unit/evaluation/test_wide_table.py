"""The table of models and benchmarks."""

import csv
import json

import pytest

from open_r1.cli import main
from open_r1.runs.privacy import hidden
from tests.support.runs import write_evaluation, write_scored_run


def model(name, seed=None, **settings):
    training = (
        None if seed is None else {"step": 10, "settings": {"beta": 0, "seed": seed, "output_dir": name} | settings}
    )
    return {"model_name_or_path": f"/private/{name}", "weights": name, "training": training}


def write_benchmark(folder, score, full_score=100, **settings):
    folder.mkdir(parents=True)
    about = {"benchmark": folder.name, "metric": "acc", "total": 50, "rows_digest": folder.name, "files": []}
    (folder / "results.json").write_text(json.dumps(about | {"score": score, "full_score": full_score} | settings))


@pytest.fixture
def compare(capsys):
    def grid(*arguments):
        capsys.readouterr()
        assert main(["compare", *map(str, arguments)]) == 0
        table, *notes = capsys.readouterr().out.strip().split("\n\n")
        header, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        return [header, *lines], notes

    return grid


@pytest.fixture
def sweep(tmp_path):
    """A base model, two seeds of one setting, and another setting that lacks a benchmark."""
    models = [model("base"), model("s0", 0), model("s1", 1), model("kl", 0, beta=0.04)]
    for about, first, second in zip(models, (20, 30, 40, 35), (0.5, 0.6, 0.8, None), strict=True):
        write_benchmark(tmp_path / about["weights"] / "math", first, **about)
        if second:
            write_benchmark(tmp_path / about["weights"] / "charts", second, full_score=1, **about)
    return [tmp_path / about["weights"] for about in models]


def test_models_are_lines_and_benchmarks_columns_in_points(compare, sweep):
    grid, notes = compare(*sweep)
    assert grid == [
        ["model", "beta", "seed", "charts", "math", "average"],
        ["base", "", "", "50.0", "20.0", "35.0"],
        [r"s\* (2 seeds)", "0", "0, 1", "70.0 ± 14.1", "35.0 ± 7.1", "52.5 ± 10.6"],
        ["kl", "0.04", "0", "", "35.0", ""],
    ]
    assert notes[0] == "charts: acc, 50 rows; math: acc, 50 rows."


def test_a_benchmark_that_only_one_seed_has_is_noted(compare, sweep):
    write_benchmark(sweep[1] / "later", 60, **model("s0", 0))
    grid, notes = compare(*sweep)
    assert grid[2][grid[0].index("later")] == ""
    assert notes[-1].endswith("(2 seeds) on later: no mean, since only 1 of the seeds had a score.")


def test_csv_and_latex_hold_the_same_table(sweep, tmp_path, capsys):
    assert main(["compare", *map(str, sweep), "--format=csv", f"--output={tmp_path / 'table.tex'}"]) == 0
    lines = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [float(lines[1][name]) for name in ("math", "average", "charts std")] == pytest.approx(
        [0.35, 0.525, 0.02**0.5]
    )
    latex = (tmp_path / "table.tex").read_text()
    assert (
        r"\begin{tabular}{lllrrr}" in latex and r"70.0 $\pm$ 14.1 & 35.0 $\pm$ 7.1" in latex and "private" not in latex
    )


def test_what_is_no_share_stays_out_of_the_average(compare, tmp_path):
    for name, score, full_score in [("a", 40, 100), ("b", 0.6, 1), ("mme", 1510.75, None), ("zero", None, 100)]:
        write_benchmark(tmp_path / name, score, full_score, **model("base"), failed_rows=2, skipped_rows=[{}, {}])
    grid, notes = compare(tmp_path)
    assert grid[1] == ["base", "40.0", "60.0", "1510.8", "", ""]  # a missing score is not averaged over
    assert notes[0].endswith("nor in the average: mme.") and notes[1] == "base on a: 2 bad rows that were not asked."


def test_datasets_and_their_tasks_are_columns_too(compare, tmp_path):
    folders = [
        write_evaluation(tmp_path / "one", 5, sources=["/data/clevr/test.jsonl"], **model("base")),
        write_evaluation(tmp_path / "two", 3, 6, ("add", "count"), sources=["/data/mix/test.jsonl"], **model("base")),
    ]
    grid, _ = compare(*folders)
    assert grid[0] == ["model", "clevr/test.jsonl", "mix/test.jsonl: add", "mix/test.jsonl: count", "average"]
    assert grid[1] == ["base", "50.0", "66.7", "33.3", "50.0"]


def test_a_model_that_was_asked_in_two_ways_has_two_lines(compare, tmp_path):
    for folder, score, template in [("a/charts", 10, "direct"), ("b/math", 20, "think"), ("c/math", 30, "direct")]:
        write_benchmark(tmp_path / folder, score, question_template=template, **model("base"))
    write_benchmark(tmp_path / "c" / "math" / "earlier-1" / "math", 99, **model("base"))
    grid, _ = compare(tmp_path)
    assert grid[1:] == [["base", "think", "", "20.0", ""], ["base", "direct", "10.0", "30.0", "20.0"]]


def test_a_dataset_beside_a_benchmark_adds_no_unset_settings(compare, tmp_path):
    for name, template, protocol in [("base", "direct", "whole_reply"), ("run", "think", "final_answer")]:
        write_benchmark(tmp_path / name / "math", 10, question_template=template, protocol=protocol, **model(name))
    write_evaluation(tmp_path / "run" / "own", 5, question_template=None, **model("run"))
    grid, _ = compare(tmp_path)
    assert [line[:3] for line in grid[1:]] == [["base", "direct", "whole_reply"], ["run", "think", "final_answer"]]


def test_long_settings_that_begin_alike_are_told_apart(compare, tmp_path):
    for name in "ab":
        write_benchmark(tmp_path / name / "math", 10, **model(name, 0, system_prompt="Think hard. " * 9 + name))
    (_, first, second), _ = compare(tmp_path)
    assert first[1] != second[1] and len(first[1]) < 60


def test_run_folders_give_their_evaluations(compare, tmp_path):
    runs = [write_scored_run(tmp_path / f"lr{rate}", {20: rate}, learning_rate=rate) for rate in (3, 7)]
    grid, _ = compare(*runs)
    assert grid == [
        ["model", "learning_rate", "test.jsonl"],
        *([f"lr{n}/checkpoint-20", str(n), f"{n}0.0"] for n in (3, 7)),
    ]


def test_a_run_that_was_only_validated_gives_its_last_validation(compare, job, tmp_path):
    assert job(f"--eval_dataset_name={job.held_out}", "--eval_strategy=steps", "--eval_steps=2") == 0
    grid, _ = compare(job.folder)
    assert len(grid) == 2 and grid[1][0] == "run"
    assert compare(job.folder.parent)[0] == grid  # as the folder of a sweep


def test_an_evaluation_in_a_run_that_cannot_be_read_is_named(tmp_path, capsys):
    run = write_scored_run(tmp_path / "run", {20: 5})
    (run / "broken").mkdir()
    (run / "broken" / "results.json").write_text('{"score": ')
    assert main(["compare", str(run)]) == 0
    assert "broken" in capsys.readouterr().err


def test_a_later_evaluation_joins_the_line_of_its_runs_validation(compare, job):
    assert job(f"--eval_dataset_name={job.held_out}", "--eval_strategy=steps", "--eval_steps=2") == 0
    later = [f"--model_name_or_path={job.folder}", f"--dataset_name={job.rows}", f"--output_dir={job.folder / 'later'}"]
    assert main(["eval", *later]) == 0
    (header, line), _ = compare(job.folder)
    assert len(header) == 4 and header[-1] == "average" and all(line)


def test_settings_that_a_manifest_hides_are_spelled_out(compare, tmp_path):
    runs = [write_scored_run(tmp_path / name, {20: 5}, dataset_name=f"owner/{name}") for name in "ab"]
    for run in runs:
        (file,) = run.rglob("results.json")
        training = {"step": 20, "settings": hidden({"dataset_name": f"owner/{run.name}"})}
        file.write_text(json.dumps(json.loads(file.read_text()) | {"training": training}))
    grid, _ = compare(*runs)
    assert [line[1] for line in grid] == ["dataset_name", "owner/a", "owner/b"]


def test_a_folder_without_scores_is_refused(tmp_path, capsys):
    assert main(["compare", str(tmp_path), "--wide"]) == 2
    assert "holds no results.json with a score" in capsys.readouterr().err
