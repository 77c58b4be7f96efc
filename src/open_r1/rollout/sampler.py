"""The one entry for sampling, in training and in evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from transformers import PreTrainedModel

from open_r1.modeling.prompt import Group, Prompt
from open_r1.rollout.settings import SamplingSettings, Seeds
from open_r1.rollout.shared import sample_shared
from open_r1.rollout.unshared import sample_unshared
from open_r1.sharing.head import project, replaced_forward
from open_r1.sharing.path import SharedPath, run_in_forward


@dataclass(frozen=True)
class Sampler:
    settings: SamplingSettings
    path: SharedPath | None
    in_lockstep: bool = False  # weights are sharded, so every rank decodes until all have finished
    fp32_head: bool = False

    @property
    def shares_prompts(self) -> bool:
        return self.path is not None and not self.settings.generate_options

    @torch.no_grad()
    def sample(self, model: nn.Module, prompts: Sequence[Prompt], count: int, seeds: Seeds = None) -> list[Group]:
        """`count` completions of each prompt, from a model that went through `prepare_model`.

        With a seed for each prompt, its completions do not depend on the other prompts.
        """
        was_training = model.training
        model.eval()  # no dropout, and no gradient checkpointing to drop the cache
        try:
            return run_in_forward(model, partial(self._sample, prompts=prompts, count=count, seeds=seeds))
        finally:
            model.train(was_training)

    def _sample(self, model: PreTrainedModel, prompts: Sequence[Prompt], count: int, seeds: Seeds) -> list[Group]:
        head = model.get_output_embeddings()
        with replaced_forward(head, partial(project, head, fp32=self.fp32_head)):
            if self.path is None or not self.shares_prompts:
                return sample_unshared(model, prompts, count, self.settings, self.in_lockstep, seeds)
            return sample_shared(model, prompts, count, self.settings, self.path, self.in_lockstep, seeds)
