"""A reward function that hangs or raises: it is named, stopped, and costs no finished step."""

import asyncio
import contextlib
import os
import re
import signal
import time

import pytest

from open_r1.cli import main
from open_r1.rewards import watchdog
from open_r1.rewards.calling import RewardCaller
from open_r1.utils.errors import RewardFailed
from tests.support import data
from tests.support.launching import SMALL_RUN
from tests.support.resuming import assert_same_run, checkpoints
from tests.support.training import token_reward

RUN = ["--max_steps=4", "--save_strategy=no", "--learning_rate=1e-3", "--gradient_accumulation_steps=2"]
RUN += ["--reward_funcs", "tests.unit.trainer.test_failing_rewards:flaky"]


def flaky(trainer_state, completion_ids, **columns):
    """In the third step, on the last rank, it does what REWARD_FAULT says."""
    is_last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    fault = os.environ.get("REWARD_FAULT") if trainer_state.global_step == 2 and is_last_rank else None
    if fault == "raise":
        raise ConnectionError("429")
    if fault == "SIGTERM":
        os.kill(os.getpid(), signal.SIGTERM)
    if fault:
        time.sleep(300)
    return token_reward(completion_ids)


def sleeps(**columns):
    time.sleep(300)


def swallows_everything(**columns):
    for _ in range(3):
        with contextlib.suppress(BaseException):
            time.sleep(300)
    return [1.0]


def backtracks(**columns):
    re.fullmatch("(a+)+b", "a" * 60)


async def waits(**columns):
    await asyncio.sleep(300)


@pytest.mark.parametrize("reward", [sleeps, swallows_everything, backtracks, waits])
def test_a_hang_is_named_and_then_stopped(monkeypatch, caplog, reward):
    monkeypatch.setattr(watchdog, "SECONDS_UNTIL_NAMED", 0.05)
    with pytest.raises(RewardFailed, match=r"slow did not return within --reward_timeout 0\.3 s"):
        RewardCaller(0.3)({"quick": lambda **columns: [1], "slow": reward}, {}, ["row"])
    assert "slow has run for 0.05 s" in caplog.text


def test_a_reward_may_still_set_an_alarm_and_async_ones_run_together():
    def with_alarm(**columns):
        signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))  # only the main thread may
        return [1]

    met = asyncio.Barrier(2)

    async def meets(**columns):
        return [await met.wait() * 0]

    assert RewardCaller(60)({"a": with_alarm, "b": meets, "c": meets}, {}, ["row"]) == {"a": [1], "b": [0], "c": [0]}


@pytest.fixture
def rows(tmp_path):
    return data.write_r1v_file(tmp_path / "data", data.MIXED_SIZES * 6)


@pytest.mark.parametrize(
    ("command", "fault", "flags", "status", "said"),
    [
        ("grpo", "raise", "--steps_per_generation=1", 2, "flaky failed on row"),
        ("grpo", "raise", "--steps_per_generation=5", 2, "flaky failed on row"),
        ("grpo", "SIGTERM", "", 143, "flaky was still running after SIGTERM"),
        pytest.param("ppo", "hang", "--reward_timeout=1", 2, "flaky did not return", marks=pytest.mark.slow),
    ],
)
def test_the_finished_steps_are_saved_and_resume_exactly(
    checkpoint, rows, tmp_path, monkeypatch, capsys, command, fault, flags, status, said
):
    def train(name, *more):
        given = [f"--model_name_or_path={checkpoint()}", f"--dataset_name={rows}", f"--output_dir={tmp_path / name}"]
        return main([command, *given, *SMALL_RUN, *RUN, *flags.split(), *more])

    with monkeypatch.context() as patch:
        patch.setenv("REWARD_FAULT", fault)
        patch.setattr(watchdog, "SECONDS_AFTER_SIGTERM", 0.2)
        assert train("run") == status
    err = capsys.readouterr().err
    assert said in err and "Step 2 is saved" in err and checkpoints(tmp_path / "run") == [2]
    assert train("run", "--resume_from_checkpoint=true") == train("straight") == 0
    assert_same_run(tmp_path / "run", tmp_path / "straight")
