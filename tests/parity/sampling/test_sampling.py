"""The shared sampler against transformers' `generate`."""

from collections import Counter

import pytest
import torch

from open_r1.modeling.encoding import PromptEncoder
from open_r1.sampling import shared
from open_r1.sampling.decoding import Decoding
from open_r1.sampling.sampler import Sampler
from open_r1.sampling.settings import SamplingSettings
from open_r1.sharing.config import sharing_config
from open_r1.sharing.scoring import prepare_model
from open_r1.utils.errors import UsageError
from tests.support import data, plain
from tests.support.checkpoints import SHARED_FAMILIES, load
from tests.support.decoding import FELL_BACK, Policy
from tests.support.training import record_calls


def sample(folder, rows, count, share=True, budget=1000, decoding="eager", **settings):
    model, processor = load(folder)
    path = sharing_config(model.config) if share else None
    prepare_model(model, path)
    encoder = PromptEncoder(processor, model.config)
    defaults = {"eos_token_id": encoder.end_token_ids(model.generation_config), "max_new_tokens": 12}
    sampler = Sampler(
        SamplingSettings(suppress_tokens=encoder.placeholder_ids, **defaults | settings),
        path,
        max_tokens_per_pass=budget,
        decoding=Decoding(decoding),
    )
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
def test_one_seed_gives_the_same_samples_as_generate(checkpoint, family, settings, caplog):
    rows = data.rows(data.ONE_IMAGE_EACH)
    ours, theirs = (sample(checkpoint(family), rows, 3, share, **settings) for share in (True, False))
    assert ours == theirs == sample(checkpoint(family), rows, 3, decoding="graph", **settings)
    assert FELL_BACK not in caplog.text
    assert all(len(set(map(tuple, completions))) > 1 for completions in ours)


def test_first_tokens_follow_the_tempered_distribution(checkpoint):
    (row,) = data.rows([[(56, 56)]])
    (completions,) = sample(checkpoint(), [row], 4000, max_new_tokens=1, temperature=0.5)
    model, processor = load(checkpoint())
    for token, count in Counter(tokens[0] for tokens in completions).most_common(3):
        expected = plain.log_probs(model, processor, row, [token], temperature=0.5)[0].exp().item()
        assert count / 4000 == pytest.approx(expected, abs=0.02)


def test_samples_depend_neither_on_the_prefills_budget_nor_on_when_ended_completions_are_dropped(
    checkpoint, monkeypatch
):
    expected = sample(checkpoint(), data.rows(), 4, max_new_tokens=20)
    assert sample(checkpoint(), data.rows(), 4, budget=1, max_new_tokens=20) == expected
    monkeypatch.setitem(shared.STEPS_BETWEEN_LOOKS, "cpu", 8)  # as on a GPU
    assert sample(checkpoint(), data.rows(), 4, max_new_tokens=20) == expected


@pytest.mark.parametrize("decoding", ["eager", "graph"])
def test_a_repeated_prompt_is_computed_once(checkpoint, decoding):
    policy = Policy(checkpoint())
    sampler, (first, second) = policy.sampler(decoding), policy.prompts[:2]
    prompts, seeds = [first, second, first], [0, 1, 2]
    alone = [sampler.sample(policy.model, [prompts[seed]], 2, [seed])[0] for seed in seeds]
    tokens = record_calls(policy.model.get_input_embeddings(), lambda args, _: args[0].numel())
    groups = sampler.sample(policy.model, prompts, 2, seeds)
    assert tokens[0] == len(first) + len(second)
    assert [(g.prompt, g.completions) for g in groups] == [(g.prompt, g.completions) for g in alone]


def test_the_filters_are_those_of_generate_in_its_order(checkpoint):
    model, processor = load(checkpoint())
    filters = {"temperature": 0.7, "top_k": 40, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.5}
    settings, inputs = SamplingSettings(1, (0,), (7,), **filters), plain.prompt_inputs(processor, data.rows()[0])
    outputs = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    theirs = model.generate(**inputs, do_sample=True, max_new_tokens=1, suppress_tokens=[7], **filters, **outputs)
    ours = settings.logits_processors(model.device)(inputs["input_ids"], theirs.logits[0])
    torch.testing.assert_close(ours, theirs.scores[0])


@pytest.mark.parametrize(("share", "decoding"), [(True, "eager"), (True, "graph"), (False, "eager")])
def test_logits_that_are_not_finite_stop_the_run(checkpoint, share, decoding, monkeypatch):
    monkeypatch.setattr("open_r1.sampling.steps.finish_logits", lambda logits, config: logits * torch.nan)
    monkeypatch.setattr("open_r1.sampling.sampler.project", lambda _, hidden, fp32: hidden[..., [0] * 263] * torch.nan)
    with pytest.raises(UsageError, match="not finite"):
        sample(checkpoint(), data.rows()[:1], 2, share, decoding=decoding)
