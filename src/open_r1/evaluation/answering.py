"""A model's replies to loaded rows. `open-r1 eval` and validation during training both get theirs here."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from open_r1.data.chats import texts
from open_r1.data.images import load_image
from open_r1.data.recorded import recorded_columns
from open_r1.evaluation.predictions import AnsweredRow, Reply
from open_r1.modeling.rows import LoadedRow
from open_r1.rollout.sampler import Sampler
from open_r1.rollout.settings import SamplingSettings
from open_r1.rollout.vllm_requests import VLLMSampler

Tokens = list[list[int]]  # one row's greedy completion, then its samples
_VIDEO_BYTES = 1 << 20


@dataclass(frozen=True)
class Answerer:
    sampler: Sampler | VLLMSampler  # its settings are those of the samples
    tokenizer: Any
    samples: int = 0
    seed: int = 0

    def generate(self, model: nn.Module, rows: Sequence[LoadedRow]) -> list[Tokens]:
        prompts, asked = [row.prompt for row in rows], self.sampler.settings
        greedy = SamplingSettings(asked.max_new_tokens, asked.eos_token_id, asked.suppress_tokens, do_sample=False)
        rounds = [replace(self.sampler, settings=greedy).sample(model, prompts, count=1)]
        if self.samples:
            rounds.append(self.sampler.sample(model, prompts, self.samples, [self._seed(row) for row in rows]))
        return [[list(ids) for group in groups for ids in group.completions] for groups in zip(*rounds, strict=True)]

    def answered(self, row: LoadedRow, tokens: Tokens) -> AnsweredRow:
        end_tokens, example = self.sampler.settings.eos_token_id, row.example
        replies = [Reply(row.reply_text(self.tokenizer, ids), ids, cut_off=ids[-1] not in end_tokens) for ids in tokens]
        asked = example.prompt if isinstance(example.prompt, str) else "".join(texts(example.prompt))
        asks_for_tags = "<think>" in asked + row.opening and "<answer>" in asked
        return AnsweredRow(
            example.place,
            example.question,
            example.solution,
            asks_for_tags,
            row.reward_prompt,
            row.reward_columns,
            replies,
            _digest(row),
            recorded_columns(example),
            example.settings.reward_funcs,
        )

    def _seed(self, row: LoadedRow) -> int:
        """The row's sampling seed. Each row has its own, so that its samples do not depend on the rows around it."""
        return int.from_bytes(hashlib.sha256(f"{self.seed}/{row.example.place.row}".encode()).digest()[:7])


def _digest(row: LoadedRow) -> str:
    """A hash of the row's media as the data holds them, so the same whatever the pixel and frame limits."""
    parts = [image.tobytes() for image in row.images]
    for video in row.example.videos:
        if isinstance(video, Path):
            with video.open("rb") as file:
                parts.append(file.read(_VIDEO_BYTES))
        else:
            parts.append(video[:_VIDEO_BYTES] if isinstance(video, bytes) else load_image(video[0]).tobytes())
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]
