"""Gemma 4's marks for thinking and for calls, as the tags that other models write, and back.

Its marks are control tokens. Dropping them like the others would leave its thinking as a part of the answer.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from open_r1.data.turns import CALL_END, CALL_START

RESULT_START = "<|tool_response>"  # with which the model ends a turn of calls
_QUOTE = '<|"|>'
_CHANNEL = "<|channel>"
_TAGS = {f"{_CHANNEL}thought": "<think>", _CHANNEL: "<think>", "<channel|>": "</think>"}
_TAGS |= {"<|tool_call>": CALL_START, "<tool_call|>": CALL_END}
_MARK = re.compile("|".join(map(re.escape, _TAGS)))
_KEPT = (_CHANNEL, "<channel|>", "<|tool_call>", "<tool_call|>", _QUOTE)
_OWN_CALL = re.compile(f"{CALL_START}(call:.*?){CALL_END}", re.S)


def as_tags(text: str) -> str:
    return _MARK.sub(lambda mark: _TAGS[mark[0]], text)


def open_thinking(text: str) -> str:
    """The `<think>` that a text ends on, with any whitespace after it. Empty if it ends otherwise."""
    text = as_tags(text)
    return text[text.rindex("<think>") :] if text.rstrip().endswith("<think>") else ""


def mark_ids(tokenizer: Any) -> dict[int, str]:
    """Return Gemma 4's marks by token id. Empty for another tokenizer, which gives them all the unknown's id."""
    ids = dict(zip(tokenizer.convert_tokens_to_ids(list(_KEPT)), _KEPT, strict=True))
    return ids if len(ids) == len(_KEPT) else {}


def decode_reply(tokenizer: Any, token_ids: Sequence[int]) -> str:
    if (marks := mark_ids(tokenizer)).keys().isdisjoint(token_ids):
        return tokenizer.decode(token_ids, skip_special_tokens=True)
    pieces = [
        "".join(marks[token] for token in run) if is_mark else tokenizer.decode(list(run), skip_special_tokens=True)
        for is_mark, run in itertools.groupby(token_ids, marks.__contains__)
    ]
    return as_tags("".join(pieces))


def with_marks(reply: str, thinks_in_a_channel: bool) -> list[str]:
    """The inverse of `decode_reply`, as text and marks in turn. With its thinking off, the model writes tags too."""
    reply = _OWN_CALL.sub(r"<|tool_call>\1<tool_call|>", reply)
    if thinks_in_a_channel:
        reply = re.sub("<think>\n?", f"{_CHANNEL}thought\n", reply).replace("</think>", "<channel|>")
    return re.split(f"({'|'.join(map(re.escape, _KEPT))})", reply)
