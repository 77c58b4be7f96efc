"""Sampling with one `--decoding` or another."""

from dataclasses import replace

import peft
import torch

from open_r1.modeling.adapters import default_lora_targets
from open_r1.modeling.encoding import PromptEncoder
from open_r1.sampling.capacity import Demand
from open_r1.sampling.decoding import Decoding
from open_r1.sampling.sampler import Sampler
from open_r1.sampling.settings import SamplingSettings
from open_r1.sharing.config import sharing_config
from open_r1.sharing.layers import kv_cache
from open_r1.sharing.scoring import prepare_model
from tests.support import data
from tests.support.checkpoints import EXPERT_FAMILIES, SHARED_FAMILIES, TEXT_FAMILIES, load

FAMILIES = [*SHARED_FAMILIES, *EXPERT_FAMILIES, *TEXT_FAMILIES]
FELL_BACK = "Decoding eagerly"


class Policy:
    """A tiny checkpoint on the shared path, with prompts of uneven lengths."""

    def __init__(self, folder, **loading):
        self.model, processor = load(folder, **loading)
        self.path, encoder = sharing_config(self.model.config), PromptEncoder(processor, self.model.config)
        prepare_model(self.model, self.path)
        rows = data.rows() if hasattr(processor, "image_processor") else data.rows([[], [], []])
        self.prompts = [encoder.encode(row["prompt"], row["images"]) for row in rows]
        self.settings = {
            "max_new_tokens": 24,
            "eos_token_id": encoder.end_token_ids(self.model.generation_config),
            "suppress_tokens": encoder.placeholder_ids,
        }

    def sampler(self, decoding, fp32_head=False, slots=None, speculation="auto", **settings):
        settings = SamplingSettings(**self.settings | settings)
        decoding = Decoding(decoding, slots, speculation)
        return Sampler(settings, self.path, fp32_head=fp32_head, with_entropies=True, decoding=decoding)

    def sample(self, sampler, count=4):
        return sampler.sample(self.model, self.prompts, count, seeds=range(len(self.prompts)))


def small_pages(monkeypatch, size=4):
    """Makes short completions cross pages, and a step read them in merged tiles."""
    monkeypatch.setattr(kv_cache, "PAGE_SIZE", size)
    monkeypatch.setattr(kv_cache, "_SPARE_BYTES", {"cpu": 0, "gpu": 0})


def few_pages(monkeypatch, spare=0):
    """Leaves the pool only so many more pages than the longest completion needs alone."""

    def within(demand, budget, slots, is_fixed=False, right=Demand.within):
        return replace(right(demand, budget, slots, is_fixed), pages=demand.most_pages(1) + spare)

    monkeypatch.setattr(Demand, "within", within)


def without_the_check(monkeypatch):
    monkeypatch.setattr("open_r1.sampling.decoding._CHECKED_REPLAYS", 0)


def add_adapter(model, **options):
    """With random weights, so that it changes what the model computes."""
    config = peft.LoraConfig(
        **{"target_modules": default_lora_targets(model.config), "r": 4, "lora_alpha": 2} | options
    )
    adapted = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter in (own for own in adapted.parameters() if own.requires_grad):
            parameter.add_(torch.randn(parameter.shape) * 0.2)
    return adapted


def tokens(groups):
    return [completion for group in groups for completion in group.completions]


def entropies(groups):
    return torch.tensor([value for group in groups for completion in group.entropies for value in completion])
