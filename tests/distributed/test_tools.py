"""Several turns on real processes, where the ranks are at different turns and only some get images."""

import pytest

from tests.support import data, games, plain, turns
from tests.support.algorithms import plain_perception_loss
from tests.support.checkpoints import load
from tests.support.decoding import FELL_BACK
from tests.support.launching import ONE_STEP, SHARDED, case, train_under
from tests.support.training import metrics, rollouts


class Uneven(turns.Pictures):
    """Row 0 ends at once, and so its rank has no observation in the first step."""

    def reset(self, solution):
        self.steps, self.ends_at_once = [], solution.split()[1] == "0"

    def step(self, text):
        return None if self.ends_at_once else super().step(text)


TURNS = [f"--environment={__name__}:Uneven", "--max_turns=3", "--max_turn_length=5", "--max_completion_length=300"]


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        case("zero3", "--decoding=graph"),
        case("ddp", "--max_tokens_per_pass=100"),
        case("ddp", "--ulysses_size=2"),
        case("zero2", ""),
        case("zero3", "--freeze_vision"),
        case("zero3", SHARDED),
        case("fsdp2_full_shard", "--decoding=graph"),
        case("fsdp2_full_shard", f"{SHARDED} --freeze_vision"),
    ],
)
def test_ranks_at_different_turns_take_the_plain_gradient_step(checkpoint, tmp_path, engine, flags):
    """No row has an image of its own. The second step shows that no rank fell behind."""
    sizes, run = [[]] * 4, tmp_path / "run"
    given = [*ONE_STEP, *TURNS, "--max_steps=2", "--save_strategy=steps", "--save_steps=1", *flags.split()]
    _, err = train_under(engine, checkpoint(), data.write_r1v_file(tmp_path / "data", sizes), run, *given)
    records = [record for record in rollouts(run) if record["step"] == 1]
    assert len(metrics(run)) == 2 and FELL_BACK not in err
    assert {one["row"] for one in records if any(turn["images"] for turn in one["turns"])} == {1}

    model, processor = load(checkpoint())
    turns.backpropagate_advantages(model, processor, data.r1v_rows(sizes), records, run)
    assert_the_plain_update(run, model, "freeze" in flags)


@pytest.mark.parametrize(
    ("engine", "command", "flags"),
    [case("zero3", "ppo", ""), case("zero3", "grpo", f"--share_prompt=false {SHARDED}")],
)
def test_ranks_at_different_turns_train_and_validate(checkpoint, tmp_path, engine, command, flags):
    rows, run = data.write_r1v_file(tmp_path / "data", data.ONE_IMAGE_EACH), tmp_path / "run"
    given = [
        *TURNS,
        "--max_steps=2",
        "--shuffle_dataset=false",
        "--eval_strategy=steps",
        f"--eval_dataset_name={rows}",
        "--held_out_overlap=keep",
    ]
    given += ["--eval_steps=2", "--per_device_eval_batch_size=1"]
    train_under(engine, checkpoint(), rows, run, *given, *flags.split(), COMMAND=command)
    assert all(log["grad_norm"] > 0 and log["completions/mean_turns"] > 1 for log in metrics(run))
    assert len(data.read_jsonl(run / "validation" / "step-2" / "predictions.jsonl")) == 4


def assert_the_plain_update(run, model, frozen):
    trained = dict(load(run / "checkpoint-1")[0].named_parameters())
    expected = {
        name: gradient for name, gradient in plain.gradients(model).items() if not (frozen and "visual" in name)
    }
    update = {name: (before - trained[name]).detach() for name, before in model.named_parameters() if name in expected}
    plain.assert_same_gradients(update, expected, tolerance=1e-3)


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        case("zero3", "--max_tokens_per_pass=250", slow=False),
        case("zero3", "--freeze_vision"),
        case("zero3", SHARDED),
        case("ddp", "--max_tokens_per_pass=250 --gradient_accumulation_steps=2"),
        case("ddp", "--ulysses_size=2"),
        case("zero2", ""),
        case("fsdp2_full_shard", "--decoding=graph"),
    ],
)
def test_ranks_under_a_window_take_the_plain_gradient_step(checkpoint, tmp_path, engine, flags):
    sizes, run = [[(84, 56)], [], [], []], tmp_path / "run"
    given = ["--environment=tests.support.games:Maze", "--reward_funcs=environment", "--keep_images=2", "--max_turns=5"]
    given += ["--max_turn_length=3", "--max_completion_length=400", "--save_strategy=steps", "--save_steps=1"]
    rows = data.write_r1v_file(tmp_path / "data", sizes)
    _, err = train_under(engine, checkpoint(), rows, run, *ONE_STEP, *given, "--max_steps=2", *flags.split())
    assert len(metrics(run)) == 2 and FELL_BACK not in err and metrics(run)[0]["sampler/logprob_gap_max"] < 1e-4
    model, processor = load(checkpoint())
    records = [record for record in rollouts(run) if record["step"] == 1]
    games.backpropagate_advantages(model, processor, data.r1v_rows(sizes), records, run, games.newest_images(2))
    assert_the_plain_update(run, model, "freeze" in flags)


@pytest.mark.parametrize(("engine", "flags"), [case("zero3", ""), case("zero3", "--freeze_vision"), case("ddp", "")])
def test_ranks_take_the_plain_step_of_a_perception_loss(checkpoint, tmp_path, engine, flags):
    sizes, run, module = [[(84, 56)], []] * 2, tmp_path / "run", "tests.support.algorithms"
    given = [f"--contrast_images_func={module}:inverted", f"--loss_func={module}:perception_loss", *flags.split()]
    given += ["--max_steps=2", "--save_strategy=steps", "--save_steps=1"]
    train_under(engine, checkpoint(), data.write_r1v_file(tmp_path / "data", sizes), run, *ONE_STEP, *given)
    model, processor = load(checkpoint())
    records = [record for record in rollouts(run) if record["step"] == 1]
    plain_perception_loss(model, processor, data.r1v_rows(sizes), records).backward()
    assert_the_plain_update(run, model, "freeze" in flags)


class DownOnOneRank(games.Maze):
    def reset(self, seed, solution):
        self.is_down = solution.split()[1] == "3"
        return super().reset(seed)

    def step(self, text):
        return 1 / 0 if self.is_down else super().step(text)


@pytest.mark.parametrize("engine", [case("zero3")])
def test_all_ranks_save_and_stop_when_the_environment_of_one_is_down(checkpoint, tmp_path, engine):
    given = [*TURNS, f"--environment={__name__}:DownOnOneRank", "--max_steps=2", "--shuffle_dataset=false"]
    rows, run = data.write_r1v_file(tmp_path / "data", [[]] * 4), tmp_path / "run"
    _, err = train_under(engine, checkpoint(), rows, run, *given, fails=True)
    assert "failed in every turn" in err and (run / "checkpoint-1").is_dir()
