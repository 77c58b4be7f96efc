"""From an environment with no data to its scores, its report and a cold start, through the commands."""

import importlib.util
import json
import runpy
import shlex
import socket
import subprocess
import sys
import time

import pytest

from open_r1.cli import main
from open_r1.data.options import DataOptions
from open_r1.data.replies import EVERY_ANSWER
from open_r1.data.splits import Split
from open_r1.trainer import GRPOConfig, GRPOTrainer
from tests.support import data
from tests.support.games import Maze
from tests.support.launching import free_port
from tests.support.training import SMALL_RUN, metrics, rollouts

GAME = ["--environment=tests.support.games:Maze"]
SMALL = ["--num_generations=6", "--logging_steps=1", "--beta=0", "--max_turn_length=3"]


def grpo(model, folder, *flags):
    return main(["grpo", f"--model_name_or_path={model}", f"--output_dir={folder}", *SMALL, *flags])


def evaluate(model, folder, *flags):
    status = main(["eval", f"--model_name_or_path={model}", f"--output_dir={folder}", *flags])
    return json.loads((folder / "results.json").read_text()) if status == 0 else status


@pytest.fixture(scope="module")
def run(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    flags = ["--max_steps=2", "--per_device_train_batch_size=3", "--max_turns=6", "--keep_images=2"]
    flags += ["--eval_strategy=steps", "--eval_steps=2", "--eval_dataset_name=seeds:50000-50007"]
    assert grpo(checkpoint(), folder, *GAME, *flags, "--metric_for_best_model=success_rate") == 0
    return folder


def test_a_run_needs_no_data_and_no_rewards_and_records_whole_episodes(run):
    records, logs = rollouts(run), metrics(run)
    for record in records:
        first, *turns = record["turns"]
        assert (first["role"], first["text"], len(first["images"])) == ("user", "Start: .", 1)
        assert record["rewards"] == {"environment": sum(turn["reward"] for turn in turns[::2])}
        assert not record["cut_off"] and ["success" in turn for turn in turns] == [*[False] * (len(turns) - 1), True]
        images = sum(len(turn["images"]) for turn in turns)
        assert len(record["completion_ids"]) == len(record["generated"]) > 4 * images + sum(record["generated"])
    wins = [record["turns"][-1]["success"] for record in records if record["step"] == 1]
    assert 0 < logs[0]["environment/success_rate"] == pytest.approx(sum(wins) / 18) and logs[0]["grad_norm"] > 0
    assert logs[0]["completions/clipped_ratio"] == 0 < logs[0]["completions/clipped_turn_ratio"]
    phases = [value for name, value in logs[0].items() if name.startswith("seconds/") and name != "seconds/step"]
    assert logs[0]["seconds/environment"] > 0 and sum(phases) == pytest.approx(logs[0]["seconds/step"])


def test_eval_and_validation_give_the_same_return_and_success_on_held_out_levels(run, tmp_path, capsys):
    results = evaluate(run, tmp_path, *GAME, "--dataset_name=seeds:50000-50007")
    (logged,), predictions = (
        data.read_jsonl(run / "eval_metrics.jsonl"),
        data.read_jsonl(tmp_path / "predictions.jsonl"),
    )
    returns = [sum(turn.get("reward", 0) for turn in prediction["turns"]) for prediction in predictions]
    assert results["mean_return"] == logged["eval_mean_return"] == pytest.approx(sum(returns) / 8)
    assert results["success_rate"] == logged["eval_success_rate"] == results["score"] == results["correct"] / 8
    assert [p["correct"] for p in predictions] == [p["turns"][-1]["success"] for p in predictions]
    assert (results["metric"], results["keep_images"], results["distinct_starts"]) == ("success", 2, 8)
    assert "mean return" in capsys.readouterr().out
    for folder in (tmp_path, run / "validation" / "step-2"):
        assert main(["regrade", str(folder)]) == 0
        assert capsys.readouterr().out.startswith("success")
    assert evaluate(run, tmp_path / "other", *GAME, "--dataset_name=seeds:1-8")["rows_digest"] != results["rows_digest"]


def test_the_default_held_out_levels_are_not_those_of_training(run, tmp_path):
    results = evaluate(run, tmp_path, *GAME, "--max_turns=1", "--num_generations=2", "--batch_size=50")
    assert results["max_completion_length"] < json.loads((run / "run.json").read_text())["max_completion_length"]
    assert results["total"] == 100 and "majority_accuracy" not in results and list(results["pass_at_k"]) == ["1", "2"]
    trained = DataOptions(json.loads((run / "run.json").read_text())["dataset_name"]).sources(Split())[0].rows.seeds
    assert not any(p["seed"] in trained for p in data.read_jsonl(tmp_path / "predictions.jsonl"))


def test_won_games_become_a_cold_start_with_what_reset_showed(run, tmp_path, capsys):
    assert main(["sft-data", str(run), f"--output_dir={tmp_path}"]) == 0
    command = shlex.split(capsys.readouterr().out.rpartition("train with: ")[2])
    won = [r for r in rollouts(run) if r["turns"][-1]["success"] and all(t["text"].strip() for t in r["turns"][1::2])]
    examples = list(DataOptions(str(tmp_path)).examples(Split(), False, EVERY_ANSWER))
    assert len(examples) == len(won) > 0 and any(turn.get("cut_off") for record in won for turn in record["turns"])
    parts = [{"type": "text", "text": "Start: "}, {"type": "image"}, {"type": "text", "text": "."}]
    assert examples[0].prompt == [{"role": "user", "content": parts}] and len(examples[0].images) == 1
    small = ["--max_steps=1", "--per_device_train_batch_size=1"]
    assert main([*command[1:], f"--model_name_or_path={run}", f"--output_dir={tmp_path / 'sft'}", *small]) == 0


def test_the_report_blames_the_limit_of_a_turn(run):
    assert main(["report", str(run)]) == 0
    page = (run / "report.html").read_text()
    assert "--max_turn_length 6" in page and "Many answers are cut off" not in page and "Validation success" in page


def test_check_and_plan_take_a_run_without_data(run, capsys):
    assert main(["check", f"--config={run / 'run.json'}", "--dataset_name=seeds:0-9"]) == 0
    assert "10 of 10 rows are usable" in capsys.readouterr().out
    peaks = []
    for window in ([], ["--keep_images=2"]):
        given = [f"--model_name_or_path={run}", *GAME, "--max_turns=40", "--max_pixels=1000000", "--gpu_memory=80"]
        assert main(["plan", *given, *window, "--json"]) == 0
        peaks.append(json.loads(capsys.readouterr().out)["peak_gb"])
    assert peaks[1] < peaks[0]


class GoesDown(Maze):
    episodes = 0

    def __init__(self, how):
        GoesDown.episodes += 1
        self.how = how if GoesDown.episodes > 6 or how == "unpaid" else None

    def step(self, text):
        if self.how == "down":
            raise ConnectionError("refused")
        return super().step(text) if self.how is None else {"wrong": (1, 2.0, False), "unpaid": "Go on."}[self.how]


@pytest.mark.parametrize(
    ("how", "message"), [("down", "failed in every turn"), ("wrong", "must return"), ("unpaid", "gave no reward")]
)
def test_a_broken_environment_saves_and_stops_the_run(checkpoint, tmp_path, capsys, monkeypatch, how, message):
    monkeypatch.setattr(GoesDown, "episodes", 0)
    flags = [f"--environment={__name__}:GoesDown", f'--environment_kwargs={{"how": "{how}"}}', "--max_turns=2"]
    assert grpo(checkpoint(), tmp_path, *flags, "--max_steps=3", "--dataset_name=seeds:0-9") == 2
    assert message in capsys.readouterr().err
    assert how == "unpaid" or (len(metrics(tmp_path)) == 1 and (tmp_path / "checkpoint-1").is_dir())


def test_an_evaluation_asks_for_what_a_checkpoint_may_not_hold(checkpoint, tmp_path, capsys):
    lake, rule = "--environment=gym:FrozenLake-v1", "--history_func=tests.support.games:two_rounds"
    kwargs, levels = '--environment_kwargs={"is_slippery": false}', "--dataset_name=seeds:0-2"
    assert grpo(checkpoint(), tmp_path / "run", lake, rule, kwargs, levels, "--max_turns=2", "--max_steps=1") == 0
    for flags, asked in (([lake, kwargs], "--history_func"), ([lake, rule], "--environment_kwargs for is_slippery")):
        assert evaluate(tmp_path / "run", tmp_path, levels, *flags) == 2 and asked in capsys.readouterr().err
    assert evaluate(tmp_path / "run", tmp_path, levels, lake, rule, kwargs)["success_rate"] == 0
    assert "the 3 levels start in only 1 way" in capsys.readouterr().out


def test_rows_with_solutions_keep_their_default_rewards_beside_the_environments(checkpoint, tmp_path):
    rows = f"--dataset_name={data.write_r1v_file(tmp_path / 'data', [[]] * 2)}"
    assert grpo(checkpoint(), tmp_path / "run", *GAME, rows, "--max_turns=2", "--max_steps=1") == 0
    assert list(rollouts(tmp_path / "run")[0]["rewards"]) == ["accuracy_reward", "format_reward", "environment"]
    assert evaluate(tmp_path / "run", tmp_path / "a", *GAME, rows)["metric"] == "success"
    results = evaluate(tmp_path / "run", tmp_path / "b", *GAME, rows, "--reward_funcs=accuracy")
    assert results["metric"] == "accuracy" and results["mean_return"] == results["rewards"]["environment"]


def test_a_trainer_with_no_dataset_closes_every_environment_after_its_rewards(checkpoint, tmp_path):
    seen = []

    def while_open(environments, turns, completions, **columns):
        seen.extend(environments)
        assert all(len(own) == len(messages) + 1 for own, messages in zip(turns, completions, strict=True))
        return [float(environment.is_closed) for environment in environments]

    flags = {name: value for name, value in SMALL_RUN.items() if name != "max_completion_length"}
    args = GRPOConfig(str(tmp_path), **flags, max_turn_length=2)
    GRPOTrainer(checkpoint(), while_open, args, environment=Maze).train()
    assert metrics(tmp_path)[0]["rewards/while_open/mean"] == 0 and [one.is_closed for one in seen] == [True] * 4
    assert json.loads((tmp_path / "run.json").read_text())["max_completion_length"] == args.max_completion_length > 5000


def test_the_cold_start_of_catch_does_not_tell_how_to_play(tmp_path):
    game = runpy.run_path(str(data.ROOT / "examples/catch/game.py"))
    game["write_cold_start"](tmp_path, 0, 40)
    examples = list(DataOptions(str(tmp_path)).examples(Split(), False, EVERY_ANSWER))
    screens = [(*one.images, *(image for turn in one.earlier_turns for image in turn.images)) for one in examples]
    is_left = [
        data.Image.open(screen).getchannel("R").crop((0, 0, 256, 220)).getbbox()[0] < 20 for (screen,) in screens
    ]
    assert sum(left == (one.replies == ("Left.",)) for left, one in zip(is_left, examples, strict=True)) == 20


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("openenv"), reason="needs openenv")
def test_the_openenv_client_plays_what_the_game_itself_does(checkpoint, tmp_path):
    folder, port = data.ROOT / "examples" / "catch", free_port()
    with subprocess.Popen([sys.executable, folder / "openenv_server.py", str(port)]) as server:
        try:
            while server.poll() is None and socket.socket().connect_ex(("127.0.0.1", int(port))):
                time.sleep(0.2)
            remote = [f"--environment={folder}/openenv_client.py:Remote"]
            remote.append(f'--environment_kwargs={{"url": "http://127.0.0.1:{port}"}}')
            for name, flags in (("remote", remote), ("local", [f"--environment={folder}/game.py:Catch"])):
                assert grpo(checkpoint(), tmp_path / name, *flags, "--max_steps=2", "--dataset_name=seeds:0-9") == 0
        finally:
            server.terminate()
    assert rollouts(tmp_path / "remote") == rollouts(tmp_path / "local")
