"""What gives a random model several turns: a tool that it calls in each, alike for TRL and for us, and a game."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import trl
import xxhash
from datasets import Dataset
from trl.chat_template_utils import qwen3_template

from open_r1.tools.episode import Episode
from tests.support.data import chat, picture
from tests.support.processors import QWEN_TEMPLATE

CROP_SIZE = (112, 112)
# Each is one token. There are so many that two completions seldom get the same crop.
CALLS = [f'<tool_call>\n{{"name": "crop", "arguments": {{"place": {place}}}}}\n</tool_call>' for place in range(512)]
# Qwen's tokenizer makes about as many tokens of its own description of a tool as ours does of these 160 bytes.
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ (tools | tojson)[:160] }}<|im_end|>\n{% endif %}"
    + QWEN_TEMPLATE.replace(
        "<|im_end|>",
        "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>",
    )
)


def crop(place: int) -> list:
    """Look closely at a part of the image.

    Args:
        place: Which part.
    """
    return [{"type": "image", "image": picture(CROP_SIZE, place)}]


def teach_tools(processor: Any) -> None:
    """`CALLS` become the last tokens of its vocabulary."""
    processor.tokenizer.add_tokens(CALLS)
    processor.tokenizer.response_template = qwen3_template
    processor.chat_template = _TEMPLATE


@contextmanager
def calling_in_every_turn(tokenizer: Any) -> Iterator[None]:
    """Once a turn is sampled, its last two tokens become a call, chosen by the others, and the end token."""
    end_turn, generate = Episode.end_turn, trl.GRPOTrainer._generate_single_turn

    def with_call(tokens: Sequence[int]) -> list[int]:
        return [*tokens[:-2], len(tokenizer) - 1 - sum(tokens) % len(CALLS), tokenizer.eos_token_id]

    def ours(episode: Episode, tokens: Sequence[int], *others: Any, **options: Any) -> None:
        end_turn(episode, with_call(tokens), *others, **options)

    def theirs(*arguments: Any, **options: Any) -> Any:
        completions, *others = generate(*arguments, **options)
        return list(map(with_call, completions)), *others

    with (
        mock.patch.object(Episode, "end_turn", ours),
        mock.patch.object(trl.GRPOTrainer, "_generate_single_turn", theirs),
    ):
        yield


class Screens:
    """A game in which every move leads to a screen that no other episode sees, so that the least can be shared."""

    def __init__(self, size: Sequence[int]) -> None:
        self._size = tuple(size)

    def reset(self, turns_to_play: int) -> Any:
        self._turns_left, self._moves = turns_to_play, ""
        return picture(self._size, 0)

    def step(self, text: str) -> tuple[Any, float, bool]:
        self._turns_left, self._moves = self._turns_left - 1, self._moves + text
        return picture(self._size, xxhash.xxh32_intdigest(self._moves.encode())), 0.0, not self._turns_left


def levels(count: int, turns: int) -> Dataset:
    """Rows for `Screens`, with rules of 256 tokens. The first only warms up, so it is short."""
    rules = chat(("Reach the goal, and keep off the holes. " * 7)[:256], 0)
    return Dataset.from_list([{"prompt": rules, "turns_to_play": turns if row else 3} for row in range(count)])
