"""The shared sampler against transformers' `generate`."""

from collections import Counter

import pytest
import torch

from open_r1.modeling.encoding import PromptEncoder
from open_r1.rollout.sampler import Sampler
from open_r1.rollout.settings import SamplingSettings
from open_r1.sharing.path import prepare_model, shared_path
from tests.support import data, plain
from tests.support.checkpoints import SHARED_FAMILIES, load


def sample(folder, rows, count, share=True, **settings):
    model, processor = load(folder)
    path = shared_path(model.config) if share else None
    prepare_model(model, path)
    encoder = PromptEncoder(processor, model.config)
    defaults = {"eos_token_id": encoder.end_token_ids(model.generation_config), "max_new_tokens": 12}
    sampler = Sampler(SamplingSettings(suppress_tokens=encoder.placeholder_ids, **defaults | settings), path)
    torch.manual_seed(0)
    groups = sampler.sample(model, [encoder.encode(row["prompt"], row["images"]) for row in rows], count)
    return [group.completions for group in groups]


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("family", SHARED_FAMILIES)
def test_a_greedy_batch_matches_each_row_generated_alone(checkpoint, family, share):
    rows = data.rows()
    model, processor = load(checkpoint(family))
    placeholders = list(PromptEncoder(processor, model.config).placeholder_ids)
    expected = [plain.greedy(model, processor, row, 12, min_new_tokens=8, suppress_tokens=placeholders) for row in rows]
    actual = sample(checkpoint(family), rows, 2, share, do_sample=False, min_new_tokens=8)
    assert actual == [[tokens, tokens] for tokens in expected]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6, "top_k": 20},
        {"temperature": 1.5, "top_p": 0.7},
        {"min_p": 0.2, "repetition_penalty": 1.8},
        {"min_new_tokens": 70, "max_new_tokens": 75},
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl"])
def test_one_seed_gives_the_same_samples_as_generate(checkpoint, family, settings):
    rows = data.rows(data.ONE_IMAGE_EACH)
    shared, unshared = (sample(checkpoint(family), rows, 3, share, **settings) for share in (True, False))
    assert shared == unshared
    assert all(len(set(map(tuple, completions))) > 1 for completions in shared)


def test_first_tokens_follow_the_tempered_distribution(checkpoint):
    (row,) = data.rows([[(56, 56)]])
    (completions,) = sample(checkpoint(), [row], 4000, max_new_tokens=1, temperature=0.5)
    model, processor = load(checkpoint())
    for token, count in Counter(tokens[0] for tokens in completions).most_common(3):
        expected = plain.log_probs(model, processor, row, [token], temperature=0.5)[0].exp().item()
        assert count / 4000 == pytest.approx(expected, abs=0.02)
