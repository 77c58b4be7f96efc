"""A reply's text, with its thinking in `<think>` tags whichever marks the model wrote."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

# Gemma 4's are control tokens. Dropping them like the others would leave its thinking as a part of the answer.
_TAGS = {"<|channel>": "<think>", "<channel|>": "</think>"}
_CHANNEL_NAME = re.compile("(?<=<think>)thought(?=\n)")


def decode_reply(tokenizer: Any, token_ids: Sequence[int]) -> str:
    ids = dict(zip(tokenizer.convert_tokens_to_ids(list(_TAGS)), _TAGS.values(), strict=True))
    if len(ids) < len(_TAGS) or ids.keys().isdisjoint(token_ids):  # unknown marks all get one id
        return tokenizer.decode(token_ids, skip_special_tokens=True)
    pieces = [
        "".join(ids[token] for token in run) if is_mark else tokenizer.decode(list(run), skip_special_tokens=True)
        for is_mark, run in itertools.groupby(token_ids, ids.__contains__)
    ]
    return _CHANNEL_NAME.sub("", "".join(pieces))
