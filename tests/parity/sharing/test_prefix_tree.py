"""Completions in turns, packed as a prefix tree, against plain transformers on each trajectory alone."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from open_r1.modeling.prompt import Group, Observation, Prompt, Transcript, all_token_ids, full_length, generated_mask
from open_r1.sharing.head import HeadSettings
from open_r1.sharing.packing import added_tokens, observations_from, plan_trees, prefix_tree
from open_r1.sharing.scoring import score
from tests.support import plain
from tests.support.checkpoints import EXPERT_FAMILIES, SHARED_FAMILIES, load
from tests.support.training import record_calls, vision_tower
from tests.support.turns import Pictures, Player, trajectory_log_probs

# By its length, a turn gets the first picture (4), the second (1), text (2) or nothing (3).
SCRIPTS = [
    ["same", "a", "end"],
    ["same", "a", "fin"],  # shares two turns and both pictures
    ["same", "same", "end"],  # a picture of the same size and other content, after the same turn
    ["sand", "ok", "same", "end"],  # shares two tokens, and gets a picture that the tower has seen
    ["end"],
    ["same", "a", "end"],
]


def played(folder):
    player = Player(folder, environment=Pictures, sizes=[[(84, 56)], []], tokens=900)
    return player, [player.replay(*SCRIPTS), player.replay(*SCRIPTS[2:5], row=1)]


def groups_of(episodes):
    return [Group(own[0].prompt, [episode.transcript for episode in own]) for own in episodes]


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("family", [*SHARED_FAMILIES, *EXPERT_FAMILIES])
def test_log_probs_and_gradients_are_those_of_each_trajectory_alone(checkpoint, family, share):
    player, episodes = played(checkpoint(family))
    scores = score(player.model.train(), groups_of(episodes), player.path if share else None, HeadSettings())
    weights = torch.randn(scores.log_probs.shape)
    (scores.log_probs * weights).sum().backward()

    model, processor = load(checkpoint(family))
    pairs = [(row, episode) for row, own in zip(player.data, episodes, strict=True) for episode in own]
    for (row, episode), ours, weight in zip(pairs, scores.log_probs, weights, strict=True):
        transcript, images = episode.transcript, [image for turn in episode.turns for image in turn.images]
        alone = trajectory_log_probs(
            model, processor, row, all_token_ids(transcript), generated_mask(transcript), images
        )
        torch.testing.assert_close(ours[: len(alone)], alone, atol=1e-4, rtol=0)
        assert not ours[len(alone) :].any()
        (alone * weight[: len(alone)]).sum().backward()
    plain.assert_same_gradients(plain.gradients(player.model), plain.gradients(model))


def test_the_routers_loss_counts_each_trajectorys_own_tokens(checkpoint):
    player, episodes = played(checkpoint("qwen3_vl_moe"))
    shared, alone = (
        score(player.model, groups_of(episodes), path, HeadSettings(), True) for path in (player.path, None)
    )
    torch.testing.assert_close(shared.routing, alone.routing, atol=1e-3, rtol=1e-4)


def test_what_completions_have_in_common_is_computed_once(checkpoint):
    player, (episodes, _) = played(checkpoint())
    patches = record_calls(vision_tower(player.model), lambda args, kwargs: len(args[0]))
    tokens = record_calls(player.model.get_decoder(), lambda args, kwargs: kwargs["inputs_embeds"].size(1))
    score(player.model, groups_of([episodes[:2]]), player.path, HeadSettings())
    score(player.model, groups_of([episodes]), player.path, HeadSettings())
    assert patches == [24 + 16 + 16] * 2
    assert tokens[0] == len(episodes[0].prompt) - 1 + episodes[0].length + len("fin")


OBSERVATIONS = [
    Observation(torch.tensor([7] * length), {}, {"pixel_values": name}, digest=name)
    for name, length in (("x", 2), ("y", 2), ("z", 3))
]
TURNS = st.lists(st.integers(0, 1), min_size=1, max_size=3)
EXCHANGES = st.lists(st.tuples(TURNS, st.sampled_from(OBSERVATIONS)), max_size=3)
TRANSCRIPTS = st.builds(lambda earlier, last: Transcript.of([*sum(earlier, ()), last]), EXCHANGES, TURNS)


@given(st.lists(TRANSCRIPTS, min_size=1, max_size=6), st.integers(1, 3))
def test_every_token_attends_to_its_own_history_and_no_history_is_packed_twice(completions, prompt_length):
    def read(completion):
        seen = iter(one.digest for _, one in completion.observations for _ in range(len(one)))
        ids = zip(all_token_ids(completion), generated_mask(completion), strict=True)
        return [*["p"] * prompt_length, *(token if is_written else next(seen) for token, is_written in ids)][:-1]

    tree = prefix_tree(completions)
    packed = ["p"] * (prompt_length - 1)
    for completion, suffix in zip(completions, tree, strict=True):
        packed += (added := read(completion)[prompt_length - 1 + suffix.shared :])
        shown = "".join(one.digest * len(one) for one in observations_from(completion, suffix.shared))
        assert shown == "".join(token for token in added if token in ("x", "y", "z"))
    plan, predicting = plan_trees([(prompt_length, tree)])
    histories = [
        tuple(packed[key] for key in keys[: len(keys) - count + query + 1])
        for keys, count in zip(plan.key_index.split(plan.key_lengths), plan.query_lengths, strict=True)
        for query in range(count)
    ]
    assert len(set(histories)) == len(packed) == prompt_length - 1 + added_tokens(completions)
    expected = [
        tuple(read(one)[: prompt_length + place])
        for one in completions
        for place in range(full_length(one))
        if generated_mask(one)[place]
    ]
    assert [histories[place] for place in predicting] == expected


def test_observations_are_equal_by_their_pixels_too():
    dark, again, light = (Prompt(torch.tensor([7]), {}, {"pixel_values": torch.full((2,), x)}) for x in (0.0, 0.0, 1.0))
    assert Observation.of(dark) == Observation.of(again) != Observation.of(light)
