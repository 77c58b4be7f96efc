"""Windows, two-way images and gated delta nets against plain transformers, on prompts long enough to tell."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from open_r1.modeling.prompt import Group, Transcript
from open_r1.sampling import shared
from open_r1.sampling.decoder_cache import DecoderCache
from open_r1.sharing.attention import sdpa_segments
from open_r1.sharing.head import HeadSettings
from open_r1.sharing.layers import delta_net, stack
from open_r1.sharing.layers.attention import Attention
from open_r1.sharing.layers.delta_kernels import CHUNK, DeltaInputs, DeltaShape
from open_r1.sharing.layers.delta_net import StateSteps
from open_r1.sharing.layers.interface import Tree
from open_r1.sharing.packing import plan_trees, prefix_tree
from open_r1.sharing.prefill import prefill
from open_r1.sharing.scoring import score
from tests.support import data, plain
from tests.support.checkpoints import load
from tests.support.decoding import FELL_BACK, Policy, small_pages, tokens
from tests.support.published import PUBLISHED, WINDOW
from tests.support.scoring import Scored
from tests.support.turns import Pictures, Player

CPU = torch.device("cpu")
LONG = " ".join(map(str, range(50)))
BRANCHES = [[2 * CHUNK + 3, 1, 30], [WINDOW, CHUNK], [5, 2]]
TURNS = {"max_turns": 4, "max_turn_length": 9}


def with_long_prompts(folder):
    scored, generator = Scored(folder), torch.Generator().manual_seed(0)
    scored.rows = data.rows(data.MIXED_SIZES[:3])
    scored.rows[0]["prompt"][0]["content"].append({"type": "text", "text": LONG})
    scored.rows[2]["prompt"][0]["content"].insert(1, {"type": "text", "text": LONG})
    scored.groups = [
        Group(
            scored.encoder.encode(row["prompt"], row["images"]),
            [torch.randint(256, (length,), generator=generator).tolist() for length in lengths],
        )
        for row, lengths in zip(scored.rows, BRANCHES, strict=True)
    ]
    assert len(scored.groups[0].prompt) > 2 * CHUNK
    return scored


def assert_matches_plain_transformers(folder, is_prefilled):
    """A prefilled prompt's group is split over two passes, as the trainer splits one."""
    scored = with_long_prompts(folder)
    scored.model.gradient_checkpointing_enable({"use_reentrant": False})
    (first, *others), given = scored.groups, (scored.path, HeadSettings())
    passes = [(scored.groups, {})]
    if is_prefilled:
        (kept,) = prefill(scored.model, [first.prompt], scored.path)
        halves = Group(first.prompt, first.completions[:1]), Group(first.prompt, first.completions[1:])
        passes = [([halves[0]], {first.prompt: kept.detached_kv}), ([halves[1], *others], {first.prompt: kept.layers})]
    actual = []
    for groups, prefilled in passes:
        log_probs = score(scored.model, groups, *given, prefilled=prefilled).log_probs
        (log_probs.sum(dim=1) * (torch.arange(len(log_probs)) + len(actual) - 2.5)).sum().backward()
        actual += log_probs.detach()

    model, processor = load(folder)
    pairs = [(row, one) for row, group in zip(scored.rows, scored.groups, strict=True) for one in group.completions]
    for place, (row, completion) in enumerate(pairs):
        expected = plain.log_probs(model, processor, row, completion)[0]
        torch.testing.assert_close(
            actual[place][: len(completion)], expected, rtol=0, atol=1e-4, msg="log-probs differ"
        )
        (expected.sum() * (place - 2.5)).backward()
    plain.assert_same_gradients(plain.gradients(scored.model), plain.gradients(model))


@pytest.mark.parametrize("is_prefilled", [False, True])
@pytest.mark.parametrize("family", PUBLISHED)
def test_long_prompts_and_uneven_branches_match_plain_transformers(checkpoint, family, is_prefilled):
    assert_matches_plain_transformers(checkpoint(family), is_prefilled)


@pytest.mark.parametrize("is_prefilled", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_comparison_fails_when_the_states_gradient_is_cut(checkpoint, monkeypatch, family, is_prefilled):
    rule = delta_net.delta_rule
    monkeypatch.setattr(delta_net, "delta_rule", lambda *given: rule(*given[:-1], given[-1].detach()))
    with pytest.raises(AssertionError, match="is off by"):
        assert_matches_plain_transformers(checkpoint(family), is_prefilled)


def miscount(monkeypatch, **changes):
    kind = stack._kind

    def wrong(*given):
        found = kind(*given)
        return replace(found, **changes) if found.window else found

    monkeypatch.setattr(stack, "_kind", wrong)


@pytest.mark.parametrize("fault", ["window too short", "window too long", "images"])
@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gemma4-moe"])
def test_the_comparison_fails_when_a_mask_is_off(checkpoint, monkeypatch, family, fault):
    if fault == "images":
        miscount(monkeypatch, two_way_images=family == "gemma4")
    else:
        miscount(monkeypatch, window=WINDOW + (1 if fault.endswith("long") else -1))
    with pytest.raises(AssertionError, match="log-probs differ"):
        assert_matches_plain_transformers(checkpoint(family), is_prefilled=False)


def test_a_layer_that_does_not_hand_its_tokens_over_stops_the_pass(checkpoint):
    scored = Scored(checkpoint("qwen3_5"))
    scored.model.get_decoder().layers[1]._forward_pre_hooks.clear()
    with pytest.raises(RuntimeError, match="Layer 1 mixes tokens in a way that cannot be shared"):
        scored.score()


SHAPE = DeltaShape(key_heads=1, value_heads=2, key_size=3, value_size=2, kernel_size=4)
COMPLETIONS = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=7), min_size=1, max_size=5)


def delta_net_alone(inputs, weight):
    """The layer's equations, a token at a time. `inputs` has each token's projections, and then its gates."""
    projected, gates = inputs[:, : SHAPE.channels], inputs[:, SHAPE.channels :].view(-1, 2, SHAPE.value_heads)
    windows = torch.nn.functional.pad(projected, (0, 0, 3, 0)).unfold(0, 4, 1)
    state, outputs = torch.zeros(SHAPE.value_heads, SHAPE.key_size, SHAPE.value_size), []
    for mixed, (decay, beta) in zip(torch.nn.functional.silu((windows * weight).sum(-1)), gates, strict=True):
        query, key = (x / (x.square().sum() + 1e-6).sqrt() for x in mixed[:6].split(3))
        state = state * decay.exp().view(-1, 1, 1)
        state = state + key.view(-1, 1) * (beta.view(-1, 1) * (mixed[6:].view(2, 2) - key @ state)).unsqueeze(1)
        outputs.append(query @ state / 3**0.5)
    return torch.stack(outputs)


def attention_alone(inputs, window):
    behind = torch.arange(len(inputs)).unsqueeze(1) - torch.arange(len(inputs))
    scores = (inputs[:, :2] @ inputs[:, 2:4].T).masked_fill((behind < 0) | (behind >= window), -torch.inf)
    return (scores.softmax(-1) @ inputs[:, 4:6]).unsqueeze(1)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 6), COMPLETIONS, st.booleans()), min_size=1, max_size=3), st.integers(0, 5))
def test_every_path_through_any_tree_is_that_path_alone(groups, window):
    """A window of 0 stands for the delta net. Some prompts come as the state that a pass of their own has left."""
    torch.manual_seed(0)
    kind = Attention(1, 1, 2, window) if window else delta_net.GatedDeltaNet(SHAPE)
    weight = torch.randn(SHAPE.channels, 4)

    def drawn(count):
        return torch.cat([torch.randn(count, SHAPE.channels), -torch.rand(count, 2) / 9, torch.rand(count, 2)], dim=1)

    def run(plan, inputs, pasts=(), past_lengths=()):
        layer = kind.over(Tree(plan, torch.zeros(len(inputs), dtype=torch.bool), past_lengths), sdpa_segments, CPU)
        if window:
            output, state_after = layer(pasts, *inputs[None, None, :, :6].split(2, dim=3), 1.0, 0.0)
            return output[0], state_after
        return layer(pasts, DeltaInputs(inputs[:, :-4], weight, inputs[:, -4:].view(-1, 2, 2)))

    trees = [(length, prefix_tree([Transcript((*one, 0)) for one in completions])) for length, completions, _ in groups]
    prefilled = [place for place, (*_, is_prefilled) in enumerate(groups) if is_prefilled]
    prompts = [drawn(length) for length, _ in trees]
    suffixes = [drawn(sum(suffix.added for suffix in tree)) for _, tree in trees]
    pasts = []
    for prompt in (prompts[place] for place in prefilled):
        _, state_after = run(plan_trees([(len(prompt), prefix_tree([[0]]))])[0], prompt)
        pasts.append(kind.without_last_token(state_after(slice(0, len(prompt)))))
    packed = [[prompt[:-1]] * (i not in prefilled) + [suffixes[i]] for i, prompt in enumerate(prompts)]
    plan, predicting = plan_trees(trees, prefilled)
    past_lengths = [len(prompts[place]) - 1 for place in prefilled]
    actual, _ = run(plan, torch.cat([part for parts in packed for part in parts]), pasts, past_lengths)

    expected = []
    for prompt, added, (_, tree) in zip(prompts, suffixes, trees, strict=True):
        for path in (torch.cat([prompt[:-1], added[suffix.indexes]]) for suffix in tree):
            alone = attention_alone(path, window) if window else delta_net_alone(path, weight)
            expected.append(alone[len(prompt) - 1 :])
    torch.testing.assert_close(actual[predicting], torch.cat(expected), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", PUBLISHED)
def test_the_same_draws_give_generates_tokens_far_past_the_window(checkpoint, family, monkeypatch, caplog):
    small_pages(monkeypatch)
    policy = Policy(checkpoint(family))
    policy.prompts = [group.prompt for group in with_long_prompts(checkpoint(family)).groups]
    lengths = {"min_new_tokens": 2 * WINDOW, "max_new_tokens": 4 * WINDOW}
    expected = tokens(policy.sample(replace(policy.sampler("eager", **lengths), sharing=None)))
    assert len(set(map(len, expected))) > 2
    for decoding in ("eager", "graph"):
        assert tokens(policy.sample(policy.sampler(decoding, **lengths))) == expected
    assert FELL_BACK not in caplog.text


@pytest.mark.parametrize("error", [-1, 1])
def test_sampling_differs_when_the_window_is_off_by_one(checkpoint, monkeypatch, error):
    policy = Policy(checkpoint("gemma3"))
    expected = tokens(policy.sample(replace(policy.sampler("eager"), sharing=None)))
    miscount(monkeypatch, window=WINDOW + error)
    assert tokens(policy.sample(policy.sampler("eager"))) != expected


def segments(episodes):
    return [episode.segments for episode in episodes]


@pytest.mark.parametrize(("decoding", "interval"), [("eager", 1), ("graph", 8)])
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_what_ran_on_after_a_call_is_taken_back(caller, monkeypatch, family, decoding, interval):
    monkeypatch.setitem(shared.STEPS_BETWEEN_LOOKS, "cpu", interval)
    player = Player(caller(family), tools=["zoom"], tokens=400, **TURNS)
    expected, actual = player.play(6, share=False), player.play(6, decoding=decoding)
    assert max(map(len, segments(expected))) >= 5 and segments(actual) == segments(expected)
    log_probs = [pytest.approx(episode.log_probs, abs=1e-4) for episode in expected]
    assert [episode.log_probs for episode in actual] == log_probs
    if family == "qwen3_5":  # whose state would keep it

        def pause(self, completion, right=DecoderCache.pause):
            completion.cached = len(completion.tokens)
            right(self, completion)

        monkeypatch.setattr(DecoderCache, "pause", pause)
        assert [episode.log_probs for episode in player.play(6, decoding=decoding)] != log_probs


def test_a_step_that_fails_between_two_delta_nets_loses_no_state(checkpoint, monkeypatch, caplog):
    player = Player(checkpoint("qwen3_5"), environment=Pictures, tokens=400, **TURNS)
    expected, attend, calls = segments(player.play()), StateSteps.attend, []

    def failing(self, layer, inputs):
        calls.extend([None] * (layer == 1))
        if layer == 1 and len(calls) == 12:
            raise torch.OutOfMemoryError("out of memory")
        return attend(self, layer, inputs)

    monkeypatch.setattr(StateSteps, "attend", failing)
    assert segments(player.play()) == expected and "ran out of memory" in caplog.text
