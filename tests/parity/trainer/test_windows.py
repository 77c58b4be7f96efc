"""Training under a window on the history, against plain transformers on each turn's own context."""

import peft
import pytest
import torch

from open_r1.modeling.adapters import DEFAULT_LORA_TARGETS
from open_r1.trainer import PPOConfig, PPOTrainer
from tests.support import data, games, plain
from tests.support.checkpoints import SHARED_FAMILIES, load
from tests.support.games import Maze
from tests.support.training import SMALL_RUN, make_trainer, metrics, record_calls, rollouts, train, vision_tower

LIMITS = {"max_turns": 5, "max_turn_length": 3, "max_completion_length": 900, "shuffle_dataset": False}
SIZES = [[(84, 56)], []]
SPLIT = {"max_tokens_per_pass": 300, "gradient_checkpointing": True}
KEEP_TWO = {"keep_images": 2}
ROUNDS = {"history_func": "tests.support.games:two_rounds"}


def playing(folder, output_dir, options=(), sizes=SIZES, **flags):
    options = {"environment": Maze, **dict(options)}
    return make_trainer(folder, output_dir, data.dataset(sizes), None, options, **LIMITS | flags)


def rule_of(flags):
    return games.last_two_rounds if "history_func" in flags else games.newest_images(flags.get("keep_images", 99))


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        *((family, KEEP_TWO | SPLIT) for family in SHARED_FAMILIES),
        ("qwen2_vl", {"keep_images": 1, "decoding": "graph", "beta": 0.0}),
        ("qwen2_vl", {}),
        ("qwen2_vl", KEEP_TWO | {"share_prompt": False}),
        ("qwen3_vl", KEEP_TWO | {"freeze_vision": True}),
        ("qwen3_5", ROUNDS),
        ("gemma3", ROUNDS | SPLIT),
    ],
    ids=str,
)
def test_each_turn_is_trained_in_the_context_that_it_was_sampled_in(checkpoint, tmp_path, family, flags):
    trainer = playing(checkpoint(family), tmp_path, **flags, num_iterations=2)
    (gradients,) = train(trainer)
    records, (model, processor) = rollouts(tmp_path), load(checkpoint(family))
    model.double()  # in fp32, the reference's own rounding comes to 2e-4 of some towers' gradients
    assert max(len(record["turns"]) for record in records) == 10 > min(len(record["turns"]) for record in records)
    for record, trajectory in zip(records, trainer._own_step.buffer._batch.trajectories, strict=True):
        turns, row = games.recorded_turns(record, tmp_path / "rollouts"), data.rows(SIZES)[record["row"]]
        own = torch.cat(games.log_probs_by_turn(model, processor, row, turns, rule_of(flags)))
        torch.testing.assert_close(trajectory.sampler_log_probs, own.float(), atol=1e-4, rtol=0)
        if trajectory.advantage or flags.get("beta") != 0:
            torch.testing.assert_close(trajectory.old_log_probs, own.float(), atol=1e-4, rtol=0)
        (-record["advantage"] * own.mean() / len(records)).backward()
    expected = {n: g for n, g in plain.gradients(model).items() if not ("freeze_vision" in flags and "visual" in n)}
    plain.assert_same_gradients({n: g for n, g in gradients.items() if n in expected or g.any()}, expected)


def test_the_comparison_tells_one_window_from_another(checkpoint, tmp_path):
    train(trainer := playing(checkpoint(), tmp_path, **KEEP_TWO))
    record, trajectory = max(
        zip(rollouts(tmp_path), trainer._own_step.buffer._batch.trajectories, strict=True),
        key=lambda pair: sum(len(turn["images"]) for turn in pair[0]["turns"]),
    )
    given = *load(checkpoint()), data.rows(SIZES)[record["row"]], games.recorded_turns(record, tmp_path / "rollouts")
    other = torch.cat(games.log_probs_by_turn(*given, games.newest_images(3)))
    assert (trajectory.sampler_log_probs - other).abs().max() > 1e-2


def test_an_adapter_gets_the_plain_gradient(checkpoint, tmp_path):
    adapter = peft.LoraConfig(r=2, target_modules=DEFAULT_LORA_TARGETS, init_lora_weights=False)
    trainer = playing(checkpoint(), tmp_path, {"peft_config": adapter}, **KEEP_TWO, beta=0.0, learning_rate=0.0)
    (gradients,) = train(trainer)
    trainer.save_model()
    model, processor = load(checkpoint())
    model = peft.PeftModel.from_pretrained(model, tmp_path, is_trainable=True)
    games.backpropagate_advantages(model, processor, data.rows(SIZES), rollouts(tmp_path), tmp_path, rule_of(KEEP_TWO))
    plain.assert_same_gradients(gradients, plain.gradients(model))


@pytest.mark.parametrize("flags", [{}, SPLIT], ids=["whole", "split"])
def test_the_routers_loss_is_that_of_the_unshared_contexts(checkpoint, tmp_path, flags):
    flags = flags | KEEP_TWO | {"router_aux_loss_coef": 0.5}
    (shared,), (alone,) = (
        train(playing(checkpoint("qwen3_vl_moe"), tmp_path / str(share), **flags, share_prompt=share))
        for share in (True, False)
    )
    plain.assert_same_gradients(shared, alone)
    assert metrics(tmp_path / "True")[0]["aux_loss"] == pytest.approx(metrics(tmp_path / "False")[0]["aux_loss"])


def test_ppos_critic_and_policy_see_each_turns_context(checkpoint, tmp_path):
    values = []
    for share in (True, False):
        flags = SMALL_RUN | LIMITS | KEEP_TWO | {"share_prompt": share, "beta": 0.0, "whiten_advantages": False}
        args = PPOConfig(str(tmp_path / str(share)), **flags, gamma=1.0, lam=1.0, num_ppo_epochs=2)
        first = train(trainer := PPOTrainer(checkpoint(), None, args, data.dataset(SIZES), environment=Maze))[0]
        played = trainer._own_step.buffer._batch.trajectories
        values.append(torch.cat([one.old_values for one in played]))
        model, processor = load(checkpoint())
        for record, one in zip(rollouts(args.output_dir), played, strict=True):
            turns = games.recorded_turns(record, tmp_path / str(share) / "rollouts")
            own = torch.cat(games.log_probs_by_turn(model, processor, data.rows(SIZES)[0], turns, rule_of(KEEP_TWO)))
            (-(own * (record["rewards"]["environment"] - one.old_values)).sum() / len(values[-1])).backward()
        plain.assert_same_gradients(first, plain.gradients(model))
    torch.testing.assert_close(*values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("window", [KEEP_TWO, ROUNDS], ids=str)
@pytest.mark.parametrize(("flags", "times"), [({}, 2), ({"freeze_vision": True, "vision_cache_gb": 0.0}, 1)], ids=str)
def test_the_tower_sees_each_screen_once_in_sampling_and_in_training(checkpoint, tmp_path, window, flags, times):
    trainer = playing(checkpoint(), tmp_path, sizes=[[], []], **window | flags, beta=0.0, entropy_coef=0.1)
    patches = record_calls(vision_tower(trainer.model), lambda args, kwargs: len(args[0]))
    train(trainer)
    screens = {file for record in rollouts(tmp_path) for turn in record["turns"] for file in turn["images"]}
    assert len(screens) > 8 and sum(patches) == times * 16 * len(screens)


def test_the_tokens_that_are_trained_on_grow_with_the_turns_and_not_with_their_square(checkpoint, tmp_path):
    class Endless(Maze):
        def step(self, text):
            return ["Next ", self._screen(0)], len(text), False

    sampled, trained = [], []
    for turns in (8, 16, 24):
        flags = KEEP_TWO | {"max_turns": turns, "max_completion_length": 2000, "max_tokens_per_pass": 10**5}
        trainer = playing(checkpoint(), tmp_path, {"environment": Endless}, [[]] * 2, **flags)
        calls = record_calls(trainer.model.get_decoder(), lambda _, kwargs: kwargs.get("inputs_embeds"))
        train(trainer)
        sampled.append(sum(own.size(1) for own in calls if own is not None and not own.requires_grad))
        trained.append(sum(own.size(1) for own in calls if own is not None and own.requires_grad))
    for first, second, third in (sampled, trained):
        assert third - second == pytest.approx(second - first, rel=0.1)


def test_a_long_episode_is_split_into_passes_within_the_budget(checkpoint, tmp_path):
    trainer = playing(checkpoint(), tmp_path, sizes=[[]] * 2, keep_images=1, max_tokens_per_pass=280)
    calls = record_calls(trainer.model.get_decoder(), lambda _, kwargs: kwargs.get("inputs_embeds"))
    train(trainer)
    longest = max(trainer._own_step.buffer._batch.trajectories, key=lambda one: len(one.contexts))
    assert len(longest.contexts) > 3 and max(own.size(1) for own in calls if own is not None) <= 280


def test_rollouts_with_too_many_images_to_save_are_sampled_again(checkpoint, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("open_r1.rl.buffer._MOST_PIXELS", 1000)
    flags = KEEP_TWO | {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "num_iterations": 2}
    playing(checkpoint(), tmp_path / "a", **flags).train()
    assert "too many images" in caplog.text and not list(tmp_path.glob("a/checkpoint-1/rollouts_in_use*"))
    assert playing(checkpoint(), tmp_path / "b", **flags).train(str(tmp_path / "a/checkpoint-1")).global_step == 2


@pytest.mark.parametrize("flags", [KEEP_TWO | {"freeze_vision": True}, ROUNDS | {"turn_advantage": "gigpo"}], ids=str)
def test_a_run_that_is_resumed_among_its_rollouts_ends_as_a_straight_one(checkpoint, tmp_path, flags):
    flags = flags | {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "steps_per_generation": 2}
    straight, resumed = (
        playing(checkpoint(), tmp_path / name, sizes=SIZES * 2, **flags, learning_rate=1e-2) for name in "ab"
    )
    straight.train()
    resumed.train(str(tmp_path / "a" / "checkpoint-1"))
    torch.testing.assert_close(resumed.model.state_dict(), straight.model.state_dict(), atol=0, rtol=0)
    assert rollouts(tmp_path / "b") == rollouts(tmp_path / "a")
