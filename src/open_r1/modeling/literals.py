"""Keeping a user's text text, even where it spells one of the model's control tokens, such as `<|image_pad|>`.

A processor would expand it as a placeholder, and a tokenizer would read it as the token. So the spelling is broken
before they see it, and the text around it is tokenized again afterwards, with the spelling whole.
"""

import copy
import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from open_r1.data.chats import Chat, as_parts, texts
from open_r1.modeling.prompt import Prompt

_BREAK = "qzxliteralxzq"  # letters, which any tokenizer gives back as they were


class Literals:
    def __init__(self, tokenizer: Any, placeholder_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        control = {i: token.content for i, token in added.items() if token.special or i in placeholder_ids}
        self._control_ids = control.keys()
        self.control_token = re.compile("|".join(map(re.escape, control.values())) or "(?!)")

    def occur_in(self, prompt: Chat | str) -> bool:
        # A plain-text prompt is already templated, so control tokens belong in it.
        return not isinstance(prompt, str) and any(map(self.control_token.search, texts(prompt)))

    def broken(self, text: str) -> str:
        return self.control_token.sub(lambda token: token[0][0] + _BREAK + token[0][1:], text)

    def disguised(self, chat: Chat) -> Chat:
        broken = self.broken

        def disguise(content: Any) -> Any:
            if isinstance(content, str):
                return broken(content)
            return [
                part | {"text": broken(part["text"])} if part["type"] == "text" else part for part in as_parts(content)
            ]

        return [message | {"content": disguise(message["content"])} for message in chat]

    def restored(self, prompt: Prompt, rendered: str) -> Prompt:
        """Undo `disguised` in a rendered prompt, by tokenizing the text around each broken spelling again."""
        if _BREAK not in rendered:
            return prompt
        token_ids: list[int] = []
        origins: list[int] = []  # the old index whose modality markers each token takes
        for _, run in itertools.groupby(
            enumerate(prompt.token_ids.tolist()), lambda pair: pair[1] in self._control_ids
        ):
            indexes, ids = map(list, zip(*run, strict=True))
            if _BREAK in (text := self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)):
                ids = self.as_text(text.replace(_BREAK, ""))
                indexes = indexes[:1] * len(ids)
            token_ids += ids
            origins += indexes
        token_inputs = {name: marks[origins] for name, marks in prompt.token_inputs.items()}
        return replace(prompt, token_ids=torch.tensor(token_ids), token_inputs=token_inputs)

    def as_text(self, text: str) -> list[int]:
        """Tokenize text so that none of its tokens is a control token."""

        def encode(piece: str) -> list[int]:
            return self._tokenizer_copy(piece, add_special_tokens=False, split_special_tokens=True)["input_ids"]

        ids = encode(text)
        if self._control_ids.isdisjoint(ids):
            return ids
        # A placeholder that its tokenizer does not mark as special is still matched, unless it is encoded in halves.
        starts = [0, *(token.start() + 1 for token in self.control_token.finditer(text)), len(text)]
        return [i for start, end in itertools.pairwise(starts) for i in encode(text[start:end])]

    @functools.cached_property
    def _tokenizer_copy(self) -> Any:
        """A tokenizer for `as_text`: `split_special_tokens` changes its state, which another thread may be using."""
        return copy.deepcopy(self._tokenizer)
