"""The one entry for sampling, in training and in evaluation."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn
from transformers import PreTrainedModel

from open_r1.modeling.prompt import Group, Prompt
from open_r1.rollout.decoding import Decoding
from open_r1.rollout.drawing import draw_ahead
from open_r1.rollout.settings import SamplingSettings, Seeds
from open_r1.rollout.unshared import sample_unshared
from open_r1.sharing.head import project, replaced_forward
from open_r1.sharing.passes import MAX_TOKENS_PER_PASS, runs_within
from open_r1.sharing.path import SharedPath, evaluating, run_in_forward
from open_r1.sharing.prefill import Prefill, prefill


@dataclass(frozen=True)
class Sampler:
    settings: SamplingSettings
    path: SharedPath | None
    in_lockstep: bool = False  # weights are sharded, so every rank decodes until all have finished
    fp32_head: bool = False
    max_tokens_per_pass: int = MAX_TOKENS_PER_PASS  # of the prefill
    with_entropies: bool = False  # on the shared path
    decoding: Decoding = field(default_factory=Decoding)  # likewise

    @property
    def shares_prompts(self) -> bool:
        return self.path is not None and not self.settings.generate_options

    @torch.no_grad()
    def sample(
        self,
        model: nn.Module,
        prompts: Sequence[Prompt],
        count: int,
        seeds: Seeds = None,
        prefills: Mapping[Prompt, Prefill] | None = None,
    ) -> list[Group]:
        """`count` completions of each prompt, from a model that went through `prepare_model`.

        With a seed for each prompt, its completions do not depend on the other prompts. A prompt in `prefills` is
        not computed again.
        """

        def computation(bare: PreTrainedModel) -> list[Group]:
            head = bare.get_output_embeddings()
            with replaced_forward(head, partial(project, head, fp32=self.fp32_head)):
                if self.path is None or not self.shares_prompts:
                    return sample_unshared(bare, prompts, count, self.settings, self.in_lockstep, seeds)
                ready = self._prefill(bare, prompts, self.path, dict(prefills or {}))
                draws = draw_ahead(len(prompts), count, self.settings, seeds)
                return self.decoding.decode(
                    bare, prompts, ready, draws, self.settings, self.in_lockstep, self.with_entropies, self.fp32_head
                )

        with evaluating(model):
            return run_in_forward(model, computation)

    def _prefill(
        self, model: PreTrainedModel, prompts: Sequence[Prompt], path: SharedPath, ready: dict[Prompt, Prefill]
    ) -> list[Prefill]:
        missing = [prompt for prompt in dict.fromkeys(prompts) if prompt not in ready]
        # Ranks in lockstep must make the same number of calls, whatever their prompts.
        for run in runs_within(
            [len(prompt) for prompt in missing], sys.maxsize if self.in_lockstep else self.max_tokens_per_pass
        ):
            ready.update(zip(missing[run], prefill(model, missing[run], path), strict=True))
        return [ready[prompt] for prompt in prompts]
