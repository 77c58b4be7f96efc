"""A model's replies to loaded rows. `open-r1 eval` and validation during training both get theirs here."""

import hashlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from open_r1.data.chats import texts
from open_r1.data.images import load_image
from open_r1.data.recorded import recorded_columns
from open_r1.data.videos import VideoSegment
from open_r1.evaluation.predictions import AnsweredRow, Reply
from open_r1.modeling.prompt import all_token_ids, by_prompt, generated_mask
from open_r1.modeling.rows import LoadedRow
from open_r1.sampling.drafts import RecentRollouts
from open_r1.sampling.sampler import Sampler
from open_r1.sampling.settings import SamplingSettings
from open_r1.sampling.vllm.requests import VLLMSampler
from open_r1.tools.episode import Episode
from open_r1.tools.interaction import Interaction
from open_r1.utils.patching import replaced

Tokens = list[list[int]]  # one row's first completion, then its samples
Episodes = list[list[Episode]]  # likewise, for each row
_VIDEO_BYTES = 1 << 20


@dataclass(frozen=True)
class Answerer:
    sampler: Sampler | VLLMSampler  # its settings are those of the samples
    tokenizer: Any
    samples: int = 0
    seed: int = 0
    interaction: Interaction | None = None
    patience: int = 16  # the episodes in a row that must fail for the environment to be down: a batch may be one level
    is_greedy: bool = True  # the first reply; otherwise it is one more sample

    def replies(
        self, model: nn.Module, rows: Sequence[LoadedRow], episodes: Episodes | None = None
    ) -> list[list[Reply]]:
        """Each row's first reply, then its samples. With an interaction, these are `episodes`, or `begin`'s."""
        if self.interaction is None:
            return list(map(self._replies, rows, self.generate(model, rows)))
        episodes = episodes or self.begin(rows)
        if self.is_greedy:
            with self._on_its_own():
                self._greedy.play(model, [own[:1] for own in episodes])
        if self._drawn:
            groups = [by_prompt(own[-self._drawn :]) for own in episodes]  # `reset` may have given each another prompt
            seeds = [self._seed(row) + i for row, own in zip(rows, groups, strict=True) for i in range(len(own))]
            with self._on_its_own():
                self.sampler.play(model, [group for own in groups for group in own], seeds)
        self.interaction.finish([episode for own in episodes for episode in own], self.patience)
        return [list(map(_reply_of, own)) for own in episodes]

    def begin(self, rows: Sequence[LoadedRow]) -> Episodes:
        if self.interaction is None:
            return []
        size = 1 + self.samples
        episodes = self.interaction.begin([row for row in rows for _ in range(size)], self.sampler.settings)
        return [episodes[start : start + size] for start in range(0, len(episodes), size)]

    @property
    def _drawn(self) -> int:
        return self.samples + (not self.is_greedy)

    @property
    def _greedy(self) -> Sampler | VLLMSampler:
        asked = self.sampler.settings
        greedy = SamplingSettings(asked.max_new_tokens, asked.eos_token_id, asked.suppress_tokens, do_sample=False)
        return replace(self.sampler, settings=replace(greedy, context_length=asked.context_length))

    def generate(self, model: nn.Module, rows: Sequence[LoadedRow]) -> list[Tokens]:
        """The tokens of replies of one turn."""
        prompts = [row.prompt for row in rows]
        with self._on_its_own():
            rounds = [self._greedy.sample(model, prompts, count=1)] if self.is_greedy else []
            if self._drawn:
                rounds.append(self.sampler.sample(model, prompts, self._drawn, [self._seed(row) for row in rows]))
        return [[list(ids) for group in groups for ids in group.completions] for groups in zip(*rounds, strict=True)]

    def _on_its_own(self) -> AbstractContextManager[None]:
        """Keep other batches out of the drafts. They would change the rounding, and so a close answer in 16 bits."""
        if not isinstance(self.sampler, Sampler):
            return nullcontext()
        return replaced(self.sampler.decoding, recent=RecentRollouts())

    def _replies(self, row: LoadedRow, tokens: Tokens) -> list[Reply]:
        end_tokens = self.sampler.settings.eos_token_id
        return [Reply(row.reply_text(self.tokenizer, ids), ids, cut_off=ids[-1] not in end_tokens) for ids in tokens]

    def answered(self, row: LoadedRow, tokens: Tokens) -> AnsweredRow:
        return self.with_replies(row, self._replies(row, tokens))

    def with_replies(self, row: LoadedRow, replies: Sequence[Reply]) -> AnsweredRow:
        example = row.example
        asked = example.prompt if isinstance(example.prompt, str) else "".join(texts(example.prompt))
        asks_for_tags = any(tag in asked + row.opening for tag in ("<think>", "<thinking>")) and "<answer>" in asked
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


def _reply_of(episode: Episode) -> Reply:
    transcript, turns = episode.transcript, episode.turns
    return Reply(
        turns[-1].text, all_token_ids(transcript), episode.is_cut_off, turns, generated_mask(transcript), episode
    )


def _digest(row: LoadedRow) -> str:
    """A hash of the row's media as the data holds them, so the same whatever the pixel and frame limits."""
    parts = [image.tobytes() for image in row.images]
    if not row.example.question:  # a level, which only its columns tell from another
        parts.append(ascii(recorded_columns(row.example)).encode())
    for video in row.example.videos:
        if isinstance(video, VideoSegment):
            parts.append(str(video.record()).encode())
            video = video.file
        if isinstance(video, Path):
            with video.open("rb") as file:
                parts.append(file.read(_VIDEO_BYTES))
        else:
            parts.append(video[:_VIDEO_BYTES] if isinstance(video, bytes) else load_image(video[0]).tobytes())
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]
