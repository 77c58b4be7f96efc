"""Advantages for turns against their equations, and what users' functions get of the turns."""

import math
import statistics

import pytest
import torch

from open_r1.data.turns import environment_reward
from open_r1.rl import turn_advantages
from open_r1.trainer import PPOConfig
from open_r1.utils.errors import UsageError
from tests.parity.trainer.test_windows import SIZES, playing
from tests.support import data, games, plain
from tests.support.checkpoints import load
from tests.support.training import make_trainer, rollouts, token_reward, train

NAN = math.nan


def test_returns_are_discounted_from_each_turn_to_the_end():
    returns = turn_advantages.discounted_returns(torch.tensor([[1.0, 0, 4], [2, NAN, NAN]]), gamma=0.5)
    torch.testing.assert_close(returns, torch.tensor([[2.0, 2, 4], [2, NAN, NAN]]), equal_nan=True)


def test_gigpo_compares_only_the_turns_that_saw_the_same():
    rewards, states = torch.tensor([[[0.0, 1, 5], [0, 0, NAN]]]), torch.tensor([[[0, 1, 2], [0, 1, -1]]])
    result = turn_advantages.gigpo(torch.tensor([[10.0, 20]]), rewards, states, 0.0, 2.0, "none")
    assert result[0, 0].tolist() == [10, 11, 10] and result[0, 1, :2].tolist() == [20, 19]


def standardized(value, peers):
    return (value - statistics.fmean(peers)) / (statistics.stdev(peers) + 1e-4) if len(set(peers)) > 1 else 0.0


def plain_advantages(group, kind, gamma, weight):
    """For each record, one for each of its turns. The environment weighs 2, and the other reward 0.5."""
    returns, states, totals = [], [], []
    for record in group:
        rewards = [2 * turn["reward"] for turn in record["turns"][1::2]]
        rewards[-1] += 0.5 * record["rewards"]["token_reward"]
        returns.append([sum(gamma**k * r for k, r in enumerate(rewards[t:])) for t in range(len(rewards))])
        states.append([(turn["text"], *turn["images"]) for turn in record["turns"][::2]])
        totals.append(sum(rewards))
    pairs = [pair for own, seen in zip(returns, states, strict=True) for pair in zip(own, seen, strict=True)]
    for own, seen, total in zip(returns, states, totals, strict=True):
        if kind == "discounted":
            yield [standardized(value, [other for other, _ in pairs]) for value in own]
        else:
            among = ([other for other, where in pairs if where == state] for state in seen)
            yield [standardized(total, totals) + weight * standardized(*pair) for pair in zip(own, among, strict=True)]


@pytest.mark.parametrize(("kind", "flags"), [("discounted", {}), ("gigpo", {"gigpo_weight": 0.7})])
def test_a_step_has_the_gradient_of_the_equation(checkpoint, tmp_path, kind, flags):
    flags = flags | {"turn_advantage": kind, "turn_gamma": 0.8, "keep_images": 1, "reward_weights": [2.0, 0.5]}
    flags |= {"max_turns": 5, "max_turn_length": 3, "max_completion_length": 900, "shuffle_dataset": False, "beta": 0.0}
    rewards, options = [environment_reward, token_reward], {"environment": games.Maze}
    (gradients,) = train(make_trainer(checkpoint(), tmp_path, data.dataset(SIZES), rewards, options, **flags))
    records, (model, processor) = rollouts(tmp_path), load(checkpoint())
    for group in (records[:4], records[4:]):
        for record, advantages in zip(group, plain_advantages(group, kind, 0.8, 0.7), strict=True):
            turns, row = games.recorded_turns(record, tmp_path / "rollouts"), data.rows(SIZES)[record["row"]]
            by_turn = games.log_probs_by_turn(model, processor, row, turns, games.newest_images(1))
            weighted = torch.cat([own * advantage for own, advantage in zip(by_turn, advantages, strict=True)])
            (-weighted.mean() / len(records)).backward()
            assert len(set(advantages)) > 1
    plain.assert_same_gradients(gradients, plain.gradients(model))


def test_functions_get_each_tokens_turn_and_each_turns_reward(checkpoint, tmp_path):
    seen = {}

    def of_episodes(rewards, turn_rewards):
        seen["episodes"] = turn_rewards.flatten(0, 1)
        return rewards

    def of_tokens(advantages, token_turns, turn_rewards):
        seen["tokens"] = turn_rewards.gather(1, token_turns)
        return seen["tokens"]

    def loss(log_probs, advantages, mask, token_turns, turn_rewards):
        seen["loss"] = turn_rewards.gather(1, token_turns)[mask].equal(advantages[mask])
        return -advantages * log_probs

    options = {"advantage_func": of_episodes, "token_advantage_func": of_tokens, "loss_func": loss}
    train(playing(checkpoint(), tmp_path, options, keep_images=2))
    for record, by_turn, by_token in zip(rollouts(tmp_path), seen["episodes"], seen["tokens"], strict=True):
        own = games.recorded_turns(record, tmp_path / "rollouts")[1::2]
        assert by_turn[~by_turn.isnan()].tolist() == [turn["reward"] for turn in own] and seen["loss"]
        assert by_token.tolist()[: sum(record["generated"])] == [turn["reward"] for turn in own for _ in turn["ids"]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"turn_advantage": "gae"}, "cannot be gae"),
        ({"turn_gamma": 0.5}, "--turn_gamma has no effect"),
        ({"turn_advantage": "discounted", "gigpo_weight": 2.0}, "--gigpo_weight has no effect"),
        ({"turn_advantage": "discounted", "advantage_func": "rloo"}, "reads no episode's advantage"),
        ({"turn_advantage": "gigpo", "turn_gamma": 1.5}, "from 0 to 1"),
    ],
)
def test_what_would_have_no_effect_is_refused(checkpoint, tmp_path, flags, message):
    with pytest.raises(UsageError, match=message):
        playing(checkpoint(), tmp_path, **flags)


def test_single_turns_and_ppo_refuse_advantages_for_turns(checkpoint, tmp_path):
    with pytest.raises(UsageError, match="no effect without --environment"):
        make_trainer(checkpoint(), tmp_path, turn_advantage="gigpo")
    with pytest.raises(UsageError, match="belongs to GRPO"):
        PPOConfig(str(tmp_path), turn_advantage="gigpo")
