"""Draws by position."""

import pytest
import torch
from scipy import stats

from open_r1.sampling.drawing import Race, key_at, lane_count, seed_of

CPU = torch.device("cpu")


def keys(count, position=0):
    return torch.tensor([key_at(seed_of(0, member), position) for member in range(count)])


def draw(probabilities, keys):
    return Race(len(probabilities), CPU).choose(probabilities.log().expand(len(keys), -1), keys)


@pytest.mark.parametrize("vocabulary", [6, 64, 263])
@pytest.mark.parametrize("along", ["members", "positions"])
def test_each_token_takes_its_share_and_an_impossible_one_none(vocabulary, along):
    probabilities = torch.rand(vocabulary, generator=torch.Generator().manual_seed(0)).square() + 0.02
    probabilities[1::5] = 0
    probabilities /= probabilities.sum()
    given = keys(40_000) if along == "members" else torch.tensor([key_at(7, position) for position in range(40_000)])
    counts, is_possible = draw(probabilities, given).bincount(minlength=vocabulary), probabilities > 0
    assert len(counts) == vocabulary and not counts[~is_possible].any()
    assert stats.chisquare(counts[is_possible], 40_000 * probabilities[is_possible], sum_check=False).pvalue > 1e-3


def test_a_tail_of_rare_tokens_keeps_its_mass():
    probabilities = torch.full((4096,), 0.02 / 4095).index_fill(0, torch.tensor(5), 0.98)
    assert stats.binomtest(int((draw(probabilities, keys(20_000)) != 5).sum()), 20_000, 0.02).pvalue > 1e-3


def test_one_position_tells_nothing_of_the_next():
    first, second = (draw(torch.full((8,), 1 / 8), keys(20_000, position)) for position in (3, 4))
    assert stats.chisquare((first * 8 + second).bincount(minlength=64)).pvalue > 1e-3


def test_a_rows_token_does_not_depend_on_the_other_rows():
    logits, given, race = torch.randn(9, 100), keys(9), Race(100, CPU)
    assert race.choose(logits, given)[4:6].tolist() == race.choose(logits[4:6], given[4:6]).tolist()


def test_rounding_to_bf16_changes_far_fewer_tokens_than_if_the_distribution_were_inverted():
    generator = torch.Generator().manual_seed(0)
    logits, uniform = 8 + 2 * torch.randn(2000, 4096, generator=generator), torch.rand(2000, 1, generator=generator)
    sides = logits, logits.bfloat16().float()
    raced = [Race(4096, CPU).choose(side, keys(2000)) for side in sides]
    inverted = [torch.searchsorted(side.softmax(-1).cumsum(-1), uniform) for side in sides]
    assert 10 * (raced[0] != raced[1]).sum() < (inverted[0] != inverted[1]).sum()


def test_a_row_without_a_distribution_gives_no_token():
    logits = torch.tensor([[0, 1, torch.nan, 2], [-torch.inf] * 4, [-torch.inf, -torch.inf, -torch.inf, -1e30]])
    assert Race(4, CPU).choose(logits, keys(3)).tolist() == [-1, -1, 3]


@pytest.mark.parametrize("vocabulary", [151_936, 152_064, 49_280, 262_208, 50_257])
def test_a_real_vocabulary_takes_few_numbers(vocabulary):
    assert lane_count(vocabulary) + vocabulary / lane_count(vocabulary) < 1400
