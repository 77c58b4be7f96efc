"""The sampling settings in force. The checkpoint's own generation config never adds to them."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers

from open_r1.utils.errors import UsageError

Seeds = Sequence[int] | None  # one for each prompt; None draws from the global generator


@dataclass(frozen=True)
class SamplingSettings:
    """The sampling options, named as in transformers' `GenerationConfig`."""

    max_new_tokens: int
    eos_token_id: tuple[int, ...]
    suppress_tokens: tuple[int, ...] = ()
    min_new_tokens: int = 0
    do_sample: bool = True
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    # Any other option of `generate`. Only the unshared sampler can honour these.
    generate_options: Mapping[str, Any] = field(default_factory=dict)
    context_length: int | None = None  # the model's, at which a completion is cut off

    def room_after(self, prompt: Sized) -> int:
        """The most tokens that a completion of this prompt may have."""
        if self.context_length is None:
            return self.max_new_tokens
        if len(prompt) >= self.context_length:
            raise UsageError(f"A prompt has {len(prompt)} tokens, and the model's context holds {self.context_length}.")
        return min(self.max_new_tokens, self.context_length - len(prompt))

    def within(self, tokens: int) -> "SamplingSettings":
        return replace(self, max_new_tokens=tokens, min_new_tokens=min(self.min_new_tokens, tokens))

    def logits_processors(self, device: torch.device) -> transformers.LogitsProcessorList:
        """The processors in `generate`'s order, less that of `min_new_tokens`, which depends on the step."""
        steps = transformers.LogitsProcessorList()
        if self.repetition_penalty != 1.0:
            steps.append(transformers.RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty)))
        if self.suppress_tokens:
            steps.append(transformers.SuppressTokensLogitsProcessor(self.suppress_tokens, device=device))
        if self.do_sample and self.temperature != 1.0:
            steps.append(transformers.TemperatureLogitsWarper(float(self.temperature)))
        if self.do_sample and self.top_k:
            steps.append(transformers.TopKLogitsWarper(self.top_k))
        if self.do_sample and self.top_p < 1.0:
            steps.append(transformers.TopPLogitsWarper(self.top_p))
        if self.do_sample and self.min_p:
            steps.append(transformers.MinPLogitsWarper(self.min_p))
        return steps

    def generation_config(self) -> transformers.GenerationConfig:
        randomness = {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p, "min_p": self.min_p}
        options = {
            "max_new_tokens": self.max_new_tokens,
            "min_new_tokens": self.min_new_tokens or None,
            "eos_token_id": list(self.eos_token_id),
            "pad_token_id": self.eos_token_id[0],
            "suppress_tokens": list(self.suppress_tokens) or None,
            "do_sample": self.do_sample,
            "repetition_penalty": self.repetition_penalty,
            "use_cache": True,
            "disable_compile": True,
        }
        return transformers.GenerationConfig(
            **options | (randomness if self.do_sample else {}) | {**self.generate_options}
        )

    def through_end_token(self, tokens: list[int]) -> list[int]:
        end = next((index for index, token in enumerate(tokens) if token in self.eos_token_id), len(tokens))
        return tokens[: end + 1]
