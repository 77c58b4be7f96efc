"""Drafts by lookup, against decoding without them."""

from dataclasses import replace

import pytest
import torch

from open_r1.evaluation.answering import Answerer
from open_r1.modeling.prompt import Prompt
from open_r1.sampling import drafts, shared
from open_r1.sampling.completions import Completion, Prefix
from open_r1.sampling.drafts import Drafter, RecentRollouts
from open_r1.sampling.sampler import Sampler
from open_r1.sampling.settings import SamplingSettings
from open_r1.utils.errors import UsageError
from tests.support.decoding import FELL_BACK, Policy, entropies, small_pages, tokens
from tests.support.fake_gpu import fake_gpu
from tests.support.turns import Pictures, Player

REPETITIVE = {"top_k": 2, "temperature": 0.3, "max_new_tokens": 60, "eos_token_id": ()}


def tokens_per_step(sampler):
    return sampler.decoding.counts.tokens / sampler.decoding.counts.completion_steps


@pytest.mark.parametrize("decoding", ["eager", "graph"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2_5_vl", {}),
        ("gemma4", {}),
        ("qwen3", {"repetition_penalty": 1.1, "min_new_tokens": 20}),
        ("smolvlm", {"do_sample": False}),
    ],
    ids=str,
)
def test_drafts_save_steps_and_change_nothing(checkpoint, family, options, decoding, monkeypatch, caplog):
    small_pages(monkeypatch)
    policy = Policy(checkpoint(family))
    plain, drafting = (
        policy.sampler(decoding, speculation=mode, **REPETITIVE | options) for mode in ("none", "lookup")
    )
    expected, actual = policy.sample(plain, 2), policy.sample(drafting, 2)
    assert tokens(actual) == tokens(expected) and FELL_BACK not in caplog.text
    torch.testing.assert_close(entropies(actual), entropies(expected), rtol=0, atol=1e-4)
    assert tokens_per_step(plain) == 1 < tokens_per_step(drafting)


def test_that_comparison_shows_a_draft_that_is_kept_unchecked(checkpoint, monkeypatch):
    policy = Policy(checkpoint())
    expected = tokens(policy.sample(policy.sampler("eager", speculation="none", **REPETITIVE)))
    monkeypatch.setattr(shared, "_accepted", lambda rows, draft: [row[0] for row in rows])
    assert tokens(policy.sample(policy.sampler("eager", speculation="lookup", **REPETITIVE))) != expected


def test_graphs_take_drafts(checkpoint, caplog):
    policy = Policy(checkpoint("llama"))
    expected = tokens(policy.sample(policy.sampler("eager", speculation="none", **REPETITIVE), 2))
    with fake_gpu():
        policy.model.to("cuda")
        sampler = policy.sampler("auto", speculation="lookup", **REPETITIVE)
        assert tokens(policy.sample(sampler, 2)) == expected
    assert tokens_per_step(sampler) > 1 and FELL_BACK not in caplog.text


def test_turns_take_drafts(caller):
    player = Player(caller(), tools=["zoom"], tokens=300, max_turns=4, max_turn_length=9)
    expected = [episode.segments for episode in player.play(6, share=False)]
    for _ in range(2):
        assert [episode.segments for episode in player.play(6, speculation="lookup")] == expected


def test_auto_drafts_once_guesses_have_been_right_and_never_for_a_large_batch(checkpoint, monkeypatch):
    policy, rows = Policy(checkpoint("llama")), []
    monkeypatch.setattr(
        shared, "_accepted", lambda *given, right=shared._accepted: rows.append(len(given[0])) or right(*given)
    )
    policy.sample(policy.sampler("eager", temperature=100.0, max_new_tokens=60), 2)
    policy.sample(policy.sampler("eager", do_sample=False, min_new_tokens=24), 16)
    assert set(rows) == {1}
    sampler = policy.sampler("eager", max_new_tokens=60, min_new_tokens=60)
    first = tokens(policy.sample(sampler, 1))
    sampler.decoding.counts = shared.Counts()
    assert tokens(policy.sample(sampler, 1)) == first and tokens_per_step(sampler) > 1.5  # from recent rollouts


def test_an_evaluations_batch_is_decoded_alike_whatever_came_before(checkpoint):
    player, steps = Player(checkpoint(), environment=Pictures), []
    sampler = Sampler(replace(player.settings, max_new_tokens=40, eos_token_id=()), player.path)
    for _ in range(2):
        sampler.decoding.counts = shared.Counts()
        Answerer(sampler, player.tokenizer, samples=1).generate(player.model, player.rows)
        steps.append(sampler.decoding.counts.completion_steps)
    assert steps[0] == steps[1]


def test_a_draft_comes_from_the_prompt_the_completion_a_sibling_or_a_recent_rollout():
    recent, settings = RecentRollouts(), SamplingSettings(50, eos_token_id=(99,), suppress_tokens=(98,))
    recent.add([0, 0, 0, 0, 40, 41, 42, 99])
    prefix = Prefix(Prompt(torch.tensor([0, 0, 0, 0, 10, 11, 12, 98, 5])))
    written = [[10], [20, 21, 22, 20], [30, 31, 32], [6, 30], [40], [7]]
    entries = Drafter(recent, settings, "cpu", always=True).draft(
        [Completion(prefix, 0, 50, tokens=ids) for ids in written]
    )
    assert [list(entry.draft) for entry in entries] == [[11, 12], [21, 22, 20, 21], [], [31, 32], [41, 42], []]


def test_recent_rollouts_are_bounded(monkeypatch):
    monkeypatch.setattr(drafts, "_RECENT_TOKENS", 100)
    recent = RecentRollouts()
    for start in range(0, 10_000, 20):
        recent.add(range(start, start + 20))
        indexes = recent.indexes(()) if start % 300 == 0 else ()
        assert sum(index.tokens for index in indexes) <= 240


def test_delta_nets_are_refused_by_name_and_left_out_of_auto(checkpoint):
    policy = Policy(checkpoint("qwen3_5"))
    with pytest.raises(UsageError, match="--speculation lookup cannot be honoured: the model's delta nets"):
        policy.sampler("auto", speculation="lookup").decoding.refuse_what_cannot_be(policy.model.config, is_shared=True)
    sampler = policy.sampler("eager", do_sample=False)
    policy.sample(sampler, 2)
    assert tokens_per_step(sampler) == 1
