"""From an episode's turns to the tokens that the model sees, whichever of them a window leaves in."""

import itertools
import os
import re
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from open_r1.data.chats import Chat, with_parts_added
from open_r1.data.turns import Turn
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.observations import encode_observation
from open_r1.modeling.prompt import Observation, Prompt, Segment
from open_r1.modeling.rows import LoadedRow
from open_r1.modeling.spill import Spill
from open_r1.modeling.spilled_image import spilled_image
from open_r1.utils.errors import FunctionFailed

_BETWEEN_WORDS = re.compile(r"(?<=\S) (?=\S)")


@dataclass(frozen=True, eq=False)
class Stem:
    """The beginning of a row's prompt that no window changes, and so what all of a group's contexts share.

    What `reset` showed is in the prompt's last message, and a window may drop it. So the stem ends before that, at
    a place where a tokenizer would split the text in any case.
    """

    prompt: Prompt
    text: str
    chat: Chat
    encoder: PromptEncoder
    later_images: Sequence[Any] = ()  # the row's own, if the stem ends before them

    @classmethod
    def of(cls, row: LoadedRow, encoder: PromptEncoder) -> "Stem":
        chat = row.example.prompt
        assert not isinstance(chat, str)
        openings: list[tuple[Any, ...]] = [(), (".",), (None,)] if encoder.takes_images else [(), (".",)]
        texts, marks = zip(*(encoder.render(with_parts_added(chat, parts)) for parts in openings), strict=True)
        common = os.path.commonprefix(texts)  # noqa: RUF071 (these are no paths)
        ends = [token.end() for token in encoder.literals.control_token.finditer(common)] or [0]
        end = max([ends[-1], *(space.start() for space in _BETWEEN_WORDS.finditer(common))]) or len(common)
        prompt = encoder.encode_rendered(common[:end], marks[0], row.images, row.videos)
        if not row.images or (encoder.sizes_images_alone and int(prompt.token_ids[-1]) not in encoder.placeholder_ids):
            return cls(prompt, common[:end], chat, encoder)
        # LLaVA-OneVision tiles a message's images by their number, and a prompt's last token must be text.
        return cls(encoder.encode_rendered(common[: ends[0]], marks[0]), common[: ends[0]], chat, encoder, row.images)

    def rest(self, opening: Turn) -> Prompt:
        """Encode what follows the stem, up to the model's first turn, with `opening` in the last message."""
        text, _ = self.encoder.render(with_parts_added(self.chat, opening.parts))
        if not text.startswith(self.text):
            raise FunctionFailed("The chat template rewrites a prompt by what follows it, so it cannot take a window.")
        return self.encoder.encode_rendered(text[len(self.text) :], False, [*self.later_images, *opening.images])


class ContextEncoder:
    """Encodes one batch's observations, each distinct one once. Their pixels wait in the batch's `spill`."""

    def __init__(self, encoder: PromptEncoder, end_tokens: Container[int]) -> None:
        self.tokenizer, self.spill = encoder.tokenizer, Spill()
        self._encoder, self._end_tokens = encoder, end_tokens
        self._parts: dict[str, tuple[Any, ...]] = {}
        self._observations: dict[Hashable, Observation] = {}

    def stored(self, turn: Turn) -> Turn:
        """Return the turn with its images in the spill. Equal turns share them."""
        if turn.digest not in self._parts:
            self._parts[turn.digest] = tuple(map(self._spilled, turn.parts))
        return replace(turn, parts=self._parts[turn.digest])

    def observation(self, results: Sequence[Turn], after: Sequence[int]) -> Observation:
        """Encode the results that follow a turn of these tokens."""
        end = after[-1] if after and after[-1] in self._end_tokens else None
        key = end, *((turn.role, turn.name, turn.digest) for turn in results)
        return self._once(key, lambda: encode_observation(self._encoder, results, end))

    def lead(self, stem: Stem, opening: Turn) -> Observation:
        """Encode the rest of the prompt."""
        placeholders = self._encoder.placeholder_ids
        return self._once((stem, opening.digest), lambda: Observation.of(stem.rest(opening), placeholders))

    def context(self, stem: Stem, turns: Sequence[Turn]) -> list[Segment]:
        """Encode all that follows the stem. Whatever comes before the model's first turn joins the prompt."""
        leading = list(itertools.takewhile(lambda turn: turn.role != "assistant", turns))
        opening = leading[0] if len(leading) == 1 else Turn("user", tuple(p for turn in leading for p in turn.parts))
        segments: list[Segment] = [self.lead(stem, opening)]
        written: Sequence[int] = ()
        for is_the_models, run in itertools.groupby(turns[len(leading) :], lambda turn: turn.role == "assistant"):
            if is_the_models:
                (turn,) = run
                segments.append(written := turn.token_ids or self._rewritten(stem, turn.text))
            else:
                segments.append(self.observation(list(run), written))
        return segments

    def _rewritten(self, stem: Stem, text: str) -> list[int]:
        """Encode a turn that the model did not write as it stands, without its end token: the template adds one."""
        if self._encoder.opened_thinking(stem.chat) and "think>" not in text:  # the template has opened a block
            text = f"</think>\n\n{text}"
        return self._encoder.encode_reply(stem.chat, text)[:-1]

    def _once(self, key: Hashable, encode: Callable[[], Observation]) -> Observation:
        if key not in self._observations:
            self._observations[key] = encode().spilled(self.spill, self._spilled)
        return self._observations[key]

    def _spilled(self, part: Any) -> Any:
        return part if isinstance(part, str) else spilled_image(part, self.spill)
