"""`eval --benchmarks`, with the real lmms-eval on local files."""

import csv
import json
import os
import shutil

import pytest
import requests

from open_r1.cli import main
from open_r1.evaluation.answering import Answerer
from open_r1.evaluation.predictions import Reply
from open_r1.modeling.checkpoint import PromptSettings
from tests.support import benchmarks, data, judge
from tests.support.docs import commands
from tests.support.evaluations import predictions, results
from tests.support.launching import free_port, run

pytest.importorskip("lmms_eval")
from open_r1.evaluation.lmms.relay import task_environment

ROWS = [
    {"image": data.picture((56, 56), row), "question": f"Is <image> {row}?", "answer": str(row)} for row in range(5)
]


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    folder = benchmarks.write_datasets(tmp_path_factory.mktemp("benchmarks"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", str(folder))
        yield folder


@pytest.fixture
def server(monkeypatch):
    with judge.serving(monkeypatch) as server:
        server.reply = lambda prompt: "YES" if "cat have" in prompt else "1"
        yield server


@pytest.fixture
def own(tmp_path):
    return benchmarks.write_task(tmp_path / "tasks", "own", ROWS)


@pytest.fixture
def score(checkpoint, copies, tmp_path, capsys):
    """Runs `eval`, and gives what it printed or, with a `status`, its error."""

    def printed(*flags, model=None, status=0):
        given = [f"--model_name_or_path={model or checkpoint()}", f"--output_dir={tmp_path / 'out'}"]
        capsys.readouterr()
        assert main(["eval", *given, f"--benchmark_data={copies}", "--benchmarks", *map(str, flags)]) == status
        return capsys.readouterr()[bool(status)]

    return printed


@pytest.fixture
def thinker(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "thinker")
    PromptSettings(system_prompt="Be exact.", max_completion_length=7, think_tag="think", box_order="xy").save(folder)
    return folder


def saying(monkeypatch, say):
    """Put `say(example)` in the place of the text of each reply."""
    monkeypatch.setattr(Answerer, "_replies", lambda _, row, tokens: [Reply(say(row.example), tokens[0], False)])


def test_eight_benchmarks_run_from_start_to_table(score, server, tmp_path):
    names = [name for name in benchmarks.LAYOUTS if name != "docvqa_test"]
    table = score(*names, "--max_completion_length=4", f"--judge_base_url={server.url}")
    assert [cell.strip() for cell in table.splitlines()[0].split("|")[1:-1]] == ["model", *names, "average"]
    found = {name: results(tmp_path / "out" / name) for name in names}
    assert [one["full_score"] for one in found.values()] == [100, 1, 1, 100, 1, 1, 1, 100]
    assert all(
        one["total"] == 4 and not one["failed_rows"] and one["protocol"] == "whole_reply" for one in found.values()
    )
    assert [name for name, one in found.items() if one["judge_model"] == "only-model"] == [*names[:2], names[3]]
    assert "<|video_pad|>" in found["videomme"]["prompt"] and found["chartqa"]["task_version"] == "0.0"
    assert server.keys == {f"Bearer {judge.KEY}"} and os.environ["OPENAI_API_KEY"] == judge.KEY


def test_the_docs_commands_end_in_a_table(checkpoint, copies, thinker, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    _, evaluate, compare = (words[1:] for words in commands(data.ROOT / "docs" / "benchmarks.md"))
    tiny = {"Qwen/Qwen2-VL-2B-Instruct": checkpoint(), "outputs/run": str(thinker)}
    small = [f"--benchmark_data={copies}", "--max_completion_length=2"]
    assert main([*(tiny.get(word, word) for word in evaluate), *small]) == main(compare) == 0
    header, *lines = (line for line in (tmp_path / "table.tex").read_text().splitlines() if " & " in line)
    assert header.endswith(r"chartqa & docvqa\_val & mmmu\_val & average \\") and len(lines) == 2


def test_each_task_scores_by_its_own_protocol(score, server, monkeypatch, tmp_path):
    def say(example):
        name, row, target = example.place.source, example.place.source_row, example.solution
        if name == "chartqa":  # within 5% is right
            return str(float(target) * (1.04 if row else 1.06))
        return "A" if name == "mmbench_en_dev" and row == 3 else str(target) if row else "[0, 0, 0.1, 0.1]"

    saying(monkeypatch, lambda example: "A" if str(example.place) == "row 0 of mmbench_en_dev" else say(example))
    names = ["chartqa", "mmbench_en_dev", "refcoco_bbox_rec_val:refcoco_ACC@0.5"]
    table = score(*names, "--max_completion_length=1", f"--judge_base_url={server.url}")
    # Three of MMBench's four passes are right, and so one of its two questions.
    assert [results(tmp_path / "out" / name.partition(":")[0])["score"] for name in names] == [0.75, 50.0, 0.75]
    assert [cell.strip() for cell in table.splitlines()[2].split("|")[2:-1]] == ["75.0", "50.0", "75.0", "66.7"]
    assert [p["metrics"]["relaxed_overall"] for p in predictions(tmp_path / "out" / "chartqa")] == [0, 1, 1, 1]


def test_a_thinker_is_asked_as_trained_and_hands_in_its_final_answer(score, own, thinker, monkeypatch, tmp_path):
    saying(monkeypatch, lambda example: f"<think>Not 9.</think> <answer> {example.solution} </answer>")
    score("own", f"--include_path={own}", model=thinker)
    found = results(tmp_path / "out" / "own")
    assert (found["score"], found["protocol"], found["max_completion_length"]) == (1, "final_answer", 7)
    assert "Be exact." in found["prompt"] and "Is <image> 0? Reason in <think>" in found["prompt"]

    score("own", f"--include_path={own}")
    found = results(tmp_path / "out" / "own")
    assert (found["score"], found["protocol"], found["max_completion_length"]) == (0, "whole_reply", 5)
    assert "Is <image> 0?<|im_end|>" in found["prompt"] and found["task_version"] == "1.5"
    assert results(tmp_path / "out" / "own" / "earlier-1")["score"] == 1


def test_a_score_below_one_percent_is_not_taken_for_a_share(score, own, monkeypatch, tmp_path):
    benchmarks.write_task(own, "percent", [ROWS[0] | {"answer": str(row)} for row in range(125)])
    (own / "sums.py").write_text("def percent(values):\n    return 100 * sum(values) / len(values)\n")
    text = (own / "percent.yaml").read_text()
    (own / "percent.yaml").write_text(text.replace("'aggregation': 'mean',", "'aggregation': !function sums.percent ,"))
    saying(monkeypatch, lambda example: "3")
    table = score("percent", f"--include_path={own}", "--max_completion_length=1", "--batch_size=125")
    assert results(tmp_path / "out" / "percent")["score"] == 0.8 and "| 0.8 " in table


def test_a_task_without_answers_writes_its_submission(score, monkeypatch, tmp_path):
    saying(monkeypatch, lambda example: f"said {example.place.row}")
    assert "gave no score, and wrote submissions/" in score("docvqa_test", "--max_completion_length=1")
    folder = tmp_path / "out" / "docvqa_test"
    (file,) = results(folder)["files"]
    assert json.loads((folder / file).read_text()) == [{"questionId": row, "answer": f"said {row}"} for row in range(4)]
    assert sorted(path.name for path in folder.iterdir()) == ["predictions.jsonl", "results.json", "submissions"]


@pytest.mark.parametrize("name", ["mathvista_testmini_cot", "mathverse_testmini", "mmbench_en_dev"])
def test_a_task_that_needs_a_judge_is_refused_without_one(score, no_weights_load, monkeypatch, name):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    assert f"{name} is scored with a judge. Name one with --judge_base_url" in score("chartqa", name, status=2)


def test_a_judge_that_fails_gives_no_score_and_loses_no_answer(score, server, monkeypatch, tmp_path):
    flags = "mathverse_testmini", "--max_completion_length=2", f"--judge_base_url={server.url}", "--judge_retries=0"
    working, server.reply = server.reply, lambda prompt: "YES" if "cat have" in prompt else (503, {"error": judge.KEY})
    error = score(*flags, status=2)
    assert "The judge at" in error and judge.KEY not in error and not list(tmp_path.glob("out/*/results.json"))

    server.reply = working
    monkeypatch.setattr(Answerer, "generate", lambda *arguments: pytest.fail("it sampled again"))
    score(*flags)
    assert results(tmp_path / "out" / "mathverse_testmini")["score"] == 1


def test_the_relay_serves_only_its_own_tasks():
    with task_environment() as judging:
        assert requests.post(os.environ["OPENAI_API_URL"], json={}, timeout=5).status_code == 401
    assert not judging.was_asked


def test_a_missing_video_is_a_bad_row(score, copies, tmp_path):
    clip = copies / "videomme" / "data" / "clip1.mp4"
    clip.rename(aside := tmp_path / "clip.mp4")
    try:
        assert "clip1.mp4 does not exist" in score("videomme", status=2)
        assert "2 bad rows that were not asked" in score("videomme", "--max_bad_rows=0.5")
    finally:
        aside.rename(clip)
    assert ["not_asked" in p for p in predictions(tmp_path / "out" / "videomme")] == [False, True] * 2


def test_another_copy_of_a_dataset_is_not_served_from_the_first_ones_cache(score, tmp_path):
    name, subset, split, row = benchmarks.LAYOUTS["chartqa"]
    benchmarks.write_dataset(tmp_path / "other" / name, subset, {split: [row(7)]})
    score("chartqa")
    score("chartqa", f"--benchmark_data={tmp_path / 'other'}")
    assert [p["solution"] for p in predictions(tmp_path / "out" / "chartqa")] == [row(7)["answer"]]


def test_a_group_has_one_score_if_it_averages_and_else_one_for_each_task(score, own, monkeypatch, tmp_path):
    benchmarks.write_task(own, "other", ROWS[3:])
    (own / "listed.yaml").write_text("group: listed\ntask: [own, other]\n")
    (own / "mean.yaml").write_text("group: both\ntask: [own, other]\naggregate_metric_list: [{metric: exact_match}]\n")
    saying(monkeypatch, lambda example: "3")
    score("listed", "both", f"--include_path={own}")
    scores = {folder.name: results(folder)["score"] for folder in (tmp_path / "out").iterdir()}
    assert scores == pytest.approx({"own": 1 / 5, "other": 1 / 2, "both": (1 / 5 + 1 / 2) / 2})


def test_a_task_that_samples_gets_its_temperature_and_its_repeats(score, own, tmp_path):
    benchmarks.write_task(own, "drawn", ROWS, repeats=3, generation_kwargs={"max_new_tokens": 5, "temperature": 5})
    score("drawn", "own", f"--include_path={own}", "--limit=2")
    drawn, greedy = (predictions(tmp_path / "out" / name) for name in ("drawn", "own"))
    replies = [one["completion_ids"] for one in (greedy[0], drawn[0], *drawn[0]["samples"])]
    assert len(drawn) == 2 and len(set(map(tuple, replies))) == 4


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["chartqq"], "Did you mean chartqa"),
        (["chartqa:anls"], "It has relaxed_overall"),
        (["chartqa", "--dataset_name=rows.jsonl"], "--dataset_name does not go with --benchmarks"),
        (["chartqa", "--num_generations=2"], "--num_generations does not go with"),
        (["chartqa", "--include_path=nowhere"], "nowhere is not a folder"),
        (["ai2d"], "hf download lmms-lab-encoder/ai2d"),
        (["hellaswag"], "of the type multiple_choice"),
    ],
)
def test_mistakes_are_refused_before_any_weights_load(score, no_weights_load, flags, said):
    assert said in score(*flags, status=2)


def test_a_users_task_does_not_silently_lose_to_one_of_the_same_name(score, own):
    benchmarks.write_task(own, "chartqa", ROWS)
    assert "Give yours another name" in score("chartqa", f"--include_path={own}", status=2)


def test_a_later_benchmark_becomes_a_column_of_compare_and_the_report(job, score, own, tmp_path, capsys):
    assert job() == 0
    for name in ("own", "chartqa"):
        flags = [f"--include_path={own}", "--max_completion_length=2", f"--output_dir={job.folder / 'eval'}"]
        score(name, *flags, model=job.folder)
    assert main(["compare", str(job.folder), "--format=csv"]) == 0
    (line,) = csv.DictReader(capsys.readouterr().out.splitlines())
    assert list(line) == ["model", "chartqa", "own", "average"] and line["model"] == "run"
    assert main(["report", str(job.folder)]) == 0
    assert "<th>chartqa</th><th>own</th><th>average</th>" in (job.folder / "report.html").read_text()
    assert "chartqa of lmms-eval 0.7" in (job.folder / "README.md").read_text()
    assert main(["regrade", str(job.folder / "eval" / "own")]) == 2


def test_a_model_with_tools_hands_in_its_last_turn(score, own, caller, tmp_path):
    benchmarks.write_task(own, "own", ROWS, generation_kwargs={"temperature": 1})  # it calls at random
    score("own", f"--include_path={own}", "--tools=zoom", "--max_turns=3", "--max_completion_length=90", model=caller())
    assert max(len(p["turns"]) for p in predictions(tmp_path / "out" / "own")) > 1
    assert results(tmp_path / "out" / "own")["protocol"] == "final_answer"


@pytest.mark.slow
def test_two_processes_give_one_process_answers(score, checkpoint, copies, tmp_path):
    flags = ["videomme", "mmmu_val", "--max_completion_length=4", "--batch_size=1", f"--benchmark_data={copies}"]
    score(*flags)
    given = [f"--model_name_or_path={checkpoint()}", f"--output_dir={tmp_path / 'two'}", "--benchmarks", *flags]
    launcher = ["python", "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    run([*launcher, f"--master_port={free_port()}", "-m", "open_r1", "eval", *given])
    for name in flags[:2]:
        assert predictions(tmp_path / "two" / name) == predictions(tmp_path / "out" / name)
        assert results(tmp_path / "two" / name)["score"] == results(tmp_path / "out" / name)["score"]


@pytest.mark.slow
def test_lmms_evals_own_command_gets_our_answers_and_gives_our_score(score, own, checkpoint, tmp_path):
    score("own", f"--include_path={own}")
    said = [p["answer"].strip() for p in predictions(tmp_path / "out" / "own")]
    benchmarks.write_task(own, "known", [ROWS[row] | {"answer": said[row] if row % 2 else "no"} for row in range(5)])
    score("known", f"--include_path={own}")
    flags = ["--model=open_r1", f"--model_args=pretrained={checkpoint()}", "--tasks=known", f"--include_path={own}"]
    run(["python", "-m", "lmms_eval", *flags, "--log_samples", f"--output_path={tmp_path / 'theirs'}"])
    (theirs,), (samples,) = (tmp_path.glob(f"theirs/*/*{name}") for name in ("results.json", "known.jsonl"))
    assert [sample["filtered_resps"].strip() for sample in data.read_jsonl(samples)] == said
    assert json.loads(theirs.read_text())["results"]["known"]["exact_match,none"] == 0.4
    assert results(tmp_path / "out" / "known")["score"] == 0.4
