"""From runs to a table: seeds, formats, and a run's checkpoints as a curve."""

import csv
import io
import json
import shutil
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from open_r1.cli import main
from open_r1.evaluation.table import Line, as_csv, as_latex, as_markdown
from open_r1.runs.provenance import common_name
from tests.support.runs import write_evaluation, write_scored_run


def trained(seed, step=10, processes=1, **settings):
    return {
        "step": step,
        "processes": processes,
        "settings": {"seed": seed, "output_dir": str(seed), "beta": 0} | settings,
    }


@pytest.fixture
def compare(capsys):
    def lines(*arguments):
        capsys.readouterr()
        assert main(["compare", *map(str, arguments), "--format=csv"]) == 0
        return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))

    return lines


def test_seeds_get_their_mean_and_spread(tmp_path, compare, capsys):
    folders = [write_evaluation(tmp_path / "base", 2, tasks="ab")]
    for name, seed, correct in (("kl-1", 1, 5), ("plain-1", 1, 6), ("plain-2", 2, 9), ("plain-10", 10, 6)):
        training = trained(seed, beta=0.04 * (name == "kl-1"))
        folders.append(write_evaluation(tmp_path / name, correct, tasks="ab", training=training))
    lines = compare(*folders)
    whole = [line for line in lines if not line["task"]]
    assert [line["name"] for line in whole] == ["base", "kl-1", "plain-*", "plain-1", "plain-2", "plain-10"]
    mean = [float(whole[2][name]) for name in ("accuracy", "std", "seeds", "change")]
    assert mean == pytest.approx([0.7, statistics.stdev([0.6, 0.9, 0.6]), 3, 0.5]) and not whole[2]["p"]
    assert [line["task"] for line in lines if line["seeds"]] == ["", "a", "b", "mean over tasks"]
    assert len(compare(*folders, "--hide_seeds")) == 3 * 4
    # Against a first line that is a mean, there is no paired test.
    first, other = (line for line in compare(*folders[2:], folders[1], "--hide_seeds") if not line["task"])
    assert (first["change"], float(other["change"]), other["p"]) == ("", pytest.approx(-0.2), "")

    for suffix, expected in {"md": "| 70.0% ± 17.3 ", "tex": r"plain-{*} (3 seeds) & 70.0\% $\pm$ 17.3 &"}.items():
        assert main(["compare", *map(str, folders), f"--output={tmp_path}/table.{suffix}"]) == 0
        assert (
            expected in (printed := capsys.readouterr().out) and printed == (tmp_path / f"table.{suffix}").read_text()
        )
    assert main(["compare", *map(str, folders), f"--output={tmp_path}/table.xlsx"]) == 2


@pytest.mark.parametrize(
    "other",
    [
        {"training": trained(1)},
        {"training": trained(2, step=20)},
        {"training": trained(2, processes=2)},
        {"training": trained(2) | {"changes": [{"step": 5}]}},
        {"training": trained(2) | {"inputs": {"rows": "others"}}},
        {"training": trained(2), "question_template": "direct"},
        {},
    ],
    ids=[
        "the same seed",
        "a later step",
        "more GPUs",
        "resumed with changes",
        "other rows",
        "asked otherwise",
        "unknown",
    ],
)
def test_only_other_seeds_are_averaged(tmp_path, compare, other):
    lines = compare(
        write_evaluation(tmp_path / "a", 5, training=trained(1) | {"inputs": {"rows": "these"}}),
        write_evaluation(tmp_path / "b", 6, **other),
    )
    assert [line["seeds"] for line in lines] == ["", ""]


def test_evaluations_that_recorded_no_training_are_looked_up_in_their_run(tmp_path, compare):
    runs = [write_scored_run(tmp_path / f"s{seed}", {10: 5 + seed}, seed=seed) for seed in (0, 1)]
    assert compare(*(run / "eval/checkpoint-10" for run in runs))[0]["seeds"] == "2"


def test_a_baseline_beside_deeper_folders_keeps_its_own_name(tmp_path, compare):
    names = ["base", "plain/eval/checkpoint-10", "kl/eval/checkpoint-10"]
    assert [line["name"] for line in compare(*(write_evaluation(tmp_path / name, 5) for name in names))] == names


@pytest.mark.parametrize(
    ("names", "common"), [(["s10/eval", "s11/eval"], "s*/eval"), (["10", "20"], "10, 20"), (["run", "run1"], "run*")]
)
def test_a_group_is_named_by_what_its_names_share(names, common):
    assert common_name(names) == common


@given(st.text(st.sampled_from("=+-@|&%$#_{}\\~^<*[]`,\"'\n a"), min_size=1).filter(str.strip))
def test_a_name_stays_one_cell_of_text(name):
    lines = [Line(name, 0.5)]
    cell = list(csv.reader(io.StringIO(as_csv(lines))))[1][0]
    assert cell in (name, f"'{name}") and cell[0] not in "=+-@"
    assert as_markdown(lines).splitlines()[2].replace("\\\\", "").replace("\\|", "").count("|") == 3
    row = as_latex(lines).splitlines()[4]
    unescaped = row.replace("\\textbackslash{}", "")
    for sign in "&%$#_":
        unescaped = unescaped.replace(f"\\{sign}", "")
    assert [sign for sign in unescaped if sign in "&%$#_~^"] == ["&"] and not row.startswith(("[", "*"))


def test_two_seeds_checkpoints_make_a_curve_and_a_table(job, tmp_path, compare, capsys):
    runs = [tmp_path / "outputs" / f"seed{seed}" for seed in (1, 2)]
    for seed, job.folder in enumerate(runs, start=1):
        assert job(f"--seed={seed}", "--max_steps=11", "--save_steps=5", "--beta=0", "--save_only_model") == 0
    shutil.rmtree(runs[1] / "checkpoint-11")
    given = ["eval", f"--dataset_name={job.rows}", "--max_completion_length=2", "--all_checkpoints"]
    for run, baseline in zip(runs, ([job.model], []), strict=True):
        assert main([*given, f"--output_dir={run}/eval", "--model_name_or_path", *map(str, [*baseline, run])]) == 0
    curves = [list(csv.DictReader((run / "eval/curve.csv").read_text().splitlines())) for run in runs]
    assert [line["step"] for line in curves[0]] == ["", "5", "10", "11"]
    assert [(line["name"], line["step"]) for line in curves[1]][1:] == [("checkpoint-10", "10"), ("final", "11")]
    saved = json.loads((runs[1] / "eval/final/results.json").read_text())
    assert (float(curves[1][2]["accuracy"]), saved["training"]["settings"]["seed"]) == (saved["accuracy"], 2)

    moved = shutil.move(tmp_path / "outputs", tmp_path / "moved")
    assert compare(moved / "seed1/eval/checkpoint-11", moved / "seed2/eval/final")[0]["seeds"] == "2"
    assert main(["report", *(str(moved / run.name) for run in runs), f"--table={tmp_path}/table.csv"]) == 0
    lines = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [line["seeds"] for line in lines] == ["", *["2", "", ""] * 3]
    assert "Accuracy of the checkpoints" in (moved / "seed1/report.html").read_text()

    given = [*given[:-1], f"--output_dir={tmp_path}/none"]
    assert main([*given, f"--model_name_or_path={job.model}", "--all_checkpoints"]) == 2
    (moved / "seed1/model.safetensors").unlink()
    assert main([*given, f"--model_name_or_path={moved}/seed1"]) == 2
    assert "holds no checkpoint-N" in (errors := capsys.readouterr().err) and "add --all_checkpoints" in errors
