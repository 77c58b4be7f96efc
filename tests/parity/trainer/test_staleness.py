"""`--max_staleness`, against the plain run and against its formula on plain transformers."""

import copy
import threading
import time
from collections import Counter

import pytest
import torch
from transformers import TrainerCallback

from open_r1.trainer import GRPOTrainer
from open_r1.utils.errors import FunctionFailed, UsageError
from tests.support import data, games
from tests.support.checkpoints import load
from tests.support.games import Maze
from tests.support.staleness import UNEVEN, assert_formula_on_stale_tokens, essentials
from tests.support.training import make_trainer, metrics, odd_rows_reward, rollouts, train

SIZES = [*data.MIXED_SIZES, [(56, 56)], [], [(84, 56)]][:7]
STILL = UNEVEN | {"learning_rate": 0.0, "max_steps": 7}
GAME = {"max_turns": 4, "max_turn_length": 3, "max_completion_length": 900}


def run(model, folder, options=None, rewards=None, **flags):
    given = {"rewards": rewards} if options and "environment" in options else {}
    train(make_trainer(model, folder, data.dataset(SIZES), trainer_options=options, **given, **flags))
    return rollouts(folder)


@pytest.mark.parametrize(
    ("family", "bound", "flags"),
    [
        ("qwen2_vl", 1, {}),
        ("qwen2_vl", 4, {"decoding": "graph", "speculation": "lookup", "repetition_penalty": 1.3}),
        ("qwen2_vl", 30, {"max_running_completions": 11, "freeze_vision": True, "beta": 0.0}),
        ("qwen2_vl", 3, {"num_iterations": 2}),
        (
            "qwen2_vl",
            2,
            {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "steps_per_generation": 2},
        ),
        ("qwen2_vl", 1, {"gradient_accumulation_steps": 2, "steps_per_generation": 1}),
        ("qwen3_5", 2, {}),
        ("gemma3", 2, {}),
    ],
    ids=str,
)
def test_with_no_learning_each_step_has_the_plain_runs_rows_and_tokens(checkpoint, tmp_path, family, bound, flags):
    fresh = run(checkpoint(family), tmp_path / "plain", **STILL | flags)
    stale = run(checkpoint(family), tmp_path / "stale", **STILL | flags, max_staleness=bound)
    assert essentials(stale) == essentials(fresh) and "staleness" not in fresh[0]
    assert 0 < max(record["staleness"] for record in stale) <= bound
    logs = metrics(tmp_path / "stale")
    assert max(log["staleness/max"] for log in logs) <= bound
    assert all(log.get("staleness/effective_sample_size", 1) == pytest.approx(1) for log in logs)
    assert all(log["staleness/logprob_gap"] < 1e-4 for log in logs)


def test_with_no_learning_dynamic_samplings_further_rows_have_the_plain_runs_tokens(checkpoint, tmp_path):
    def records(name, **flags):
        given = STILL | {"max_steps": 2, "max_completion_length": 6, "dynamic_sampling": True} | flags
        train(make_trainer(checkpoint(), tmp_path / name, data.dataset(SIZES), odd_rows_reward, **given))
        return rollouts(tmp_path / name)

    fresh, stale = records("plain"), records("stale", max_staleness=1)
    assert essentials(stale) == essentials(fresh) and any(record.get("left_out") for record in fresh)


@pytest.mark.parametrize(("family", "flags"), [("qwen2_vl", {}), ("qwen3_5", {"keep_images": 1})], ids=str)
def test_with_no_learning_episodes_are_the_plain_runs(checkpoint, tmp_path, family, flags):
    given = {"options": {"environment": Maze}, **STILL | GAME | flags | {"max_steps": 4}}
    fresh = run(checkpoint(family), tmp_path / "plain", **given)
    stale = run(checkpoint(family), tmp_path / "stale", **given, max_staleness=2, max_running_completions=12)
    assert essentials(stale) == essentials(fresh) and max(record["staleness"] for record in stale) > 0


@pytest.mark.parametrize("flags", [{}, {"beta": 0.0, "max_tokens_per_pass": 60, "temperature": 0.8}], ids=str)
def test_the_gradient_on_stale_tokens_is_the_formulas(checkpoint, tmp_path, flags):
    trainer = make_trainer(checkpoint(), tmp_path, data.dataset(SIZES), max_staleness=2, **UNEVEN | flags)
    assert_formula_on_stale_tokens(trainer, checkpoint(), data.rows(SIZES))


def test_a_turn_that_an_update_interrupts_has_the_log_probs_of_the_weights_that_drew_each_token(checkpoint, tmp_path):
    flags = UNEVEN | GAME | {"max_staleness": 2, "max_steps": 4, "keep_images": 2, "max_running_completions": 12}
    trainer = make_trainer(checkpoint(), tmp_path, data.dataset(SIZES), None, {"environment": Maze}, **flags)
    (model, processor), weights, trained = load(checkpoint()), [], []

    class Keep(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **parts):
            weights.append(copy.deepcopy(trainer.model.state_dict()))
            trained.extend(trainer._own_step.buffer._batch.trajectories)

    trainer.add_callback(Keep())
    trainer.train()
    mixed = [pair for pair in zip(rollouts(tmp_path), trained, strict=True) if len(pair[1].drawn_at.unique()) > 1]
    assert mixed
    for record, one in mixed[:4]:
        turns, row = games.recorded_turns(record, tmp_path / "rollouts"), data.rows(SIZES)[record["row"]]
        for step in one.drawn_at.unique():
            model.load_state_dict(weights[step])
            own = torch.cat(games.log_probs_by_turn(model, processor, row, turns, games.newest_images(2)))
            drawn = one.drawn_at == step
            torch.testing.assert_close(one.sampler_log_probs[drawn], own[drawn], atol=1e-4, rtol=0)


@pytest.fixture
def watched():
    """An environment that notes its calls, and those that were made of it."""

    class Watched:
        made, in_a_step, seconds, fails_from = [], set(), 0.0, None

        def reset(self, seed):
            self.closings, self.steps = 0, 0
            self.made.append(self)
            if len(self.made) == self.fails_from:
                raise OSError("down")
            return "Go.", {}

        def step(self, text):
            assert not self.closings
            self.in_a_step.add(self)
            time.sleep(self.seconds)
            self.in_a_step.remove(self)
            self.steps += 1
            return "On.", len(text) % 3, self.steps == 2

        def close(self):
            self.closings += 1

    return Watched


def test_every_episode_that_starts_is_trained_on_and_closed_once(checkpoint, watched, tmp_path):
    options = {"environment": watched, "eval_dataset": data.dataset(SIZES[:2])}
    flags = UNEVEN | GAME | {"max_steps": 5, "eval_strategy": "steps", "eval_steps": 2}
    records = run(checkpoint(), tmp_path, options, max_staleness=3, **flags)
    validated = 2 * len(data.read_jsonl(tmp_path / "eval_metrics.jsonl"))
    assert len(records) == 5 * 2 * 4 == len(watched.made) - validated
    assert {(one.steps, one.closings) for one in watched.made} == {(2, 1)}


def test_a_run_that_stops_closes_the_episodes_in_flight(checkpoint, watched, tmp_path):
    watched.fails_from = 4 * 8 + 3
    with pytest.raises(FunctionFailed, match=r"down(.|\n)*Step 2 is saved"):
        run(checkpoint(), tmp_path, {"environment": watched}, max_staleness=2, **UNEVEN | GAME | {"max_steps": 9})
    assert {one.closings for one in watched.made} == {1}


def test_slow_steps_go_on_during_the_update(checkpoint, watched, tmp_path):
    """Later batches' steps last until an update has seen them, so a run that waited for them would time out."""
    updated, busy = threading.Event(), []

    class Held(watched):
        seconds = 0.15

        def step(self, text):
            if self.made.index(self) >= 8:
                self.in_a_step.add(self)
                assert updated.wait(60)
            return super().step(text)

    class Look(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **parts):
            busy.append(len(watched.in_a_step))
            updated.set()

    options = {"environment": Held, "callbacks": [Look()]}
    run(checkpoint(), tmp_path, options, max_staleness=1, **UNEVEN | GAME | {"max_steps": 2})
    assert busy == [8, 0] and not any(log["tools/failure_frequency"] for log in metrics(tmp_path))


@pytest.mark.parametrize("then", ["--max_staleness=2", "--max_staleness=0", "--max_staleness=5"])
def test_a_resumed_run_loses_and_repeats_no_row(job, tmp_path, then):
    def rows_by_step():
        return Counter((record["step"], record["row"]) for record in rollouts(job.folder))

    assert job("--max_steps=7") == 0
    expected, job.folder = rows_by_step(), tmp_path / "stale"
    assert job("--max_steps=7", "--max_staleness=2") == 0
    assert job.resume("--max_steps=7", then, step=2) == 0
    assert rows_by_step() == expected


def test_rollouts_in_use_keep_their_ages_in_a_checkpoint(job, tmp_path):
    flags = ["--num_iterations=2", "--max_staleness=3", "--save_steps=3"]
    assert job(*flags) == 0
    straight = metrics(job.folder)[3]
    assert job.resume(*flags, step=3) == 0
    resumed = metrics(job.folder)[3]
    assert straight["staleness/max"] == 3 and straight["staleness/logprob_gap"] > 0
    assert all(resumed[name] == straight[name] for name in straight if name.startswith(("staleness/", "grad_norm")))


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("ppo", "--num_mini_batches=2 --per_device_train_batch_size=1"),
        ("distill", "--teacher_hint={solution}"),
        ("grpo", "--curriculum"),
        ("grpo", "--dynamic_sampling --reward_funcs tests.support.training:odd_rows_reward"),
        ("grpo", "--use_peft --loss_type=vespo --off_policy_mask_threshold=0.01"),
    ],
)
def test_other_algorithms_train_on_stale_rollouts(job, command, flags):
    job.command = command
    assert job("--max_staleness=2", *flags.split()) == 0
    assert "| `max_staleness` | 2 |" in (job.folder / "README.md").read_text()
    logs = metrics(job.folder)
    assert max(log["staleness/max"] for log in logs) == 2 and max(log["staleness/logprob_gap"] for log in logs) > 1e-3
    assert all(log["grad_norm"] > 0 and log.get("sampler/logprob_gap", 0) < 1e-4 for log in logs[1:])


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--max_staleness=-1", "must be 0 or more"),
        ("--max_stale_ratio=3", "has no effect without --max_staleness"),
        ("--max_staleness=1 --max_stale_ratio=0.5", "must be at least 1"),
        ("--max_staleness=2 --num_iterations=2", "trained on for 2 steps. Use at least 3"),
        ("--max_staleness=1 --share_prompt=false", "a sampler that can pause"),
        ("--max_staleness=1 --score_original_images", "of other images"),
    ],
)
def test_what_cannot_be_honoured_is_refused(job, no_weights_load, capsys, flags, said):
    assert job(*flags.split()) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize("method", ["_compute_loss", "_get_train_sampler"])
def test_a_subclass_that_expects_fresh_rollouts_is_refused(checkpoint, tmp_path, monkeypatch, method):
    monkeypatch.setattr(GRPOTrainer, method, lambda *arguments: None)
    with pytest.raises(UsageError, match=f"--max_staleness.*`{method}` is overridden"):
        run(checkpoint(), tmp_path, max_staleness=1)
