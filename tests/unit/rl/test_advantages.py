"""The built-in advantages and those in examples/, against their definitions."""

import itertools
import math
import runpy
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from open_r1.rl import advantages
from tests.support import data

EXAMPLES = data.ROOT / "examples" / "algorithms"
NAN = math.nan
batches = st.integers(2, 6).flatmap(
    lambda size: st.lists(
        st.lists(st.sampled_from([0.0, 0.5, 1.0, -2.0, NAN]), min_size=size, max_size=size), min_size=1, max_size=4
    )
)


def scored(group):
    return [reward for reward in group if not math.isnan(reward)]


def by_definition(groups, advantage):
    """0 for a completion that is unscored, or has nothing to be compared with."""
    rows = [[0 if math.isnan(r) or len(scored(g)) < 2 else advantage(r, scored(g)) for r in g] for g in groups]
    return torch.tensor(rows, dtype=torch.float32)


@given(batches)
def test_grpo_standardizes_within_each_group(groups):
    expected = by_definition(groups, lambda r, group: (r - statistics.mean(group)) / (statistics.stdev(group) + 1e-4))
    torch.testing.assert_close(advantages.grpo(torch.tensor(groups)), expected)


@given(batches)
def test_rloo_subtracts_the_mean_of_the_others(groups):
    expected = by_definition(groups, lambda r, group: r - (sum(group) - r) / (len(group) - 1))
    torch.testing.assert_close(advantages.rloo(torch.tensor(groups)), expected)
    example = runpy.run_path(EXAMPLES / "rloo.py")["leave_one_out"]
    torch.testing.assert_close(example(torch.tensor(groups)).nan_to_num(0), expected)


@given(batches)
def test_reinforce_baseline_centres_each_group_and_scales_the_batch(groups):
    differences = [r - statistics.mean(scored(group)) for group in groups for r in scored(group)]
    spread = statistics.stdev(differences) if len(differences) > 1 else 0
    expected = by_definition(groups, lambda r, group: (r - statistics.mean(group)) / (spread + 1e-4))
    torch.testing.assert_close(advantages.reinforce_baseline(torch.tensor(groups)), expected)


@pytest.mark.parametrize("name", advantages.ADVANTAGES)
def test_equal_rewards_give_no_advantage_however_their_mean_rounds(name):
    rewards = torch.full((2, 7), 1000.1)
    assert rewards[0].mean() != rewards[0, 0] and not advantages.ADVANTAGES[name](rewards).any()


@pytest.mark.parametrize("right", range(9))
def test_pass_at_k_is_the_mean_over_every_set_of_k(right):
    verdicts = [1.0] * right + [0.0] * (8 - right)
    earned = {members: max(verdicts[i] for i in members) for members in itertools.combinations(range(8), 4)}
    mean, spread = statistics.mean(earned.values()), statistics.pstdev(earned.values()) or math.inf
    expected = [statistics.mean((r - mean) / spread for s, r in earned.items() if i in s) for i in range(8)]
    rewards = torch.tensor([[*verdicts, NAN]])
    result = runpy.run_path(EXAMPLES / "pass_at_k.py")["pass_at_k"](rewards, rewards.unsqueeze(2))
    assert result[0].tolist() == pytest.approx([*expected, 0], abs=1e-6)
