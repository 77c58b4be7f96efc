"""Mistakes in the functions that change the algorithm, and in the flags that name them."""

import pytest

from open_r1.cli import main
from open_r1.trainer import GRPOConfig
from open_r1.utils.errors import UsageError
from tests.support import data
from tests.support.training import make_trainer, metrics, rollouts, train

HERE = "tests.unit.rl.test_functions"


def wants_more(rewards, difficulty):
    return rewards


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("grpo", "--advantage_func rlo", "Did you mean rloo?"),
        ("grpo", "--loss_func missing.py:loss", "--loss_func: the file missing.py does not exist"),
        ("grpo", f"--images_func {HERE}:nothing", "has no function nothing"),
        ("grpo", f"--advantage_func {HERE}:wants_more", "missing a required argument: 'difficulty'"),
        ("grpo", "--advantage_func rloo --scale_rewards batch", "--scale_rewards batch has no effect"),
        ("grpo", "--advantage_func rloo --multi_objective_aggregation normalize_then_sum", "Leave one out"),
        ("grpo", "--score_original_images", "no effect without --images_func"),
        ("ppo", "--advantage_func rloo", "Use --token_advantage_func"),
    ],
)
def test_a_mistake_is_refused_before_weights_load(
    checkpoint, no_weights_load, tmp_path, capsys, command, flags, message
):
    given = [f"--model_name_or_path={checkpoint()}", f"--dataset_name={data.write_r1v_file(tmp_path, [[]])}"]
    assert main([command, *given, f"--output_dir={tmp_path / 'run'}", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_config_takes_only_a_functions_name(tmp_path):
    with pytest.raises(UsageError, match="Pass the function itself to the trainer"):
        GRPOConfig(str(tmp_path), advantage_func=wants_more)


@pytest.mark.parametrize(
    ("flag", "function", "message"),
    [
        ("advantage_func", lambda rewards: rewards.flatten(), r"returned the shape \(8,\), .* the shape \(2, 4\)"),
        ("advantage_func", lambda rewards: rewards * 0 / 0, r"returned nan at \(0, 0\)"),
        ("advantage_func", lambda rewards: 1 / 0, r"failed: ZeroDivisionError.*test_functions.py, line \d+"),
        ("loss_func", lambda log_probs: log_probs.mean(), r"returned the shape \(\)"),
        ("loss_func", lambda log_probs: log_probs.detach(), "has no gradient"),
        ("token_weight_func", lambda advantages: advantages.tolist(), "must return a tensor"),
        ("images_func", lambda images, count: images, "must return a list of 4"),
        ("images_func", lambda images, count: [["noisy.png"]] * count, "and not None or 1 PIL image"),
        ("next_rows_func", lambda scheduled: [0], "must return a list of 2 rows"),
        ("next_rows_func", lambda scheduled: [0, 9], "chose 9, which is not one of `usable_rows`"),
    ],
)
def test_a_wrong_result_stops_the_run_by_name(checkpoint, tmp_path, flag, function, message):
    trainer = make_trainer(checkpoint(), tmp_path, data.dataset(data.ONE_IMAGE_EACH), trainer_options={flag: function})
    with pytest.raises(UsageError, match=f"--{flag} .*{message}"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_the_finished_steps_are_saved_when_one_fails(checkpoint, tmp_path):
    options = {"advantage_func": lambda rewards, trainer_state: rewards * (1 / (1 - trainer_state.global_step))}
    with pytest.raises(UsageError, match=r"(?s)ZeroDivisionError.*Step 1 is saved"):
        make_trainer(checkpoint(), tmp_path, trainer_options=options, max_steps=2).train()
    assert (tmp_path / "checkpoint-1" / "optimizer.pt").exists()


def test_an_unscored_completion_is_nan_and_may_stay_so(checkpoint, tmp_path):
    def reward(completions, **_):
        return [None, 1.0, 2.0, 3.0] * (len(completions) // 4)

    train(
        make_trainer(
            checkpoint(), tmp_path, rewards=reward, trainer_options={"advantage_func": lambda rewards: -rewards}
        )
    )
    assert [record["advantage"] for record in rollouts(tmp_path)] == [0, -1, -2, -3] * 2


def test_a_built_in_loss_can_be_averaged_in_another_way(checkpoint, tmp_path):
    train(make_trainer(checkpoint(), tmp_path, loss_func="cispo", loss_type="dr_grpo"))
    assert "cispo_clip_ratio" in metrics(tmp_path)[0] and "clip_ratio/low_mean" not in metrics(tmp_path)[0]
