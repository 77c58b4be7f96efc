"""From a tool's result to the tokens that stand between two of the model's turns.

Only those are ever rendered and tokenized. Doing so with the whole history would change the sampled tokens, and some
templates drop earlier thinking.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from open_r1.data.example import Chat
from open_r1.data.turns import Turn
from open_r1.errors import UsageError
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.prompt import Observation, Segment, Transcript
from open_r1.modeling.tool_format import after_calls

_REPLY = "REPLY"
_ASKED, _SAID = {"role": "user", "content": "ASK"}, {"role": "assistant", "content": _REPLY}


def encode_observation(encoder: PromptEncoder, results: Sequence[Turn], closes_turn: bool) -> Observation:
    """With `closes_turn`, it starts with the end token that the model did not write."""
    assert encoder.tools is not None
    observer = encoder.for_observations
    messages = encoder.tools.messages(results, observer.literals.broken)
    follows_calls = messages[0]["role"] == "tool" and encoder.tools.shows_results_only_after_calls
    reply: dict[str, Any] = _SAID
    if follows_calls:
        reply, messages = after_calls(messages, last_argument=_REPLY)
    _, found, text = observer.apply_template([_ASKED, reply, *messages], add_generation_prompt=True).partition(_REPLY)
    if not found:
        raise UsageError("The chat template leaves earlier replies out of a prompt, so it cannot take several turns.")
    if follows_calls and (end_of_call := observer.literals.control_token.search(text)):
        text = text[end_of_call.end() :]
    if not closes_turn and (end := observer.literals.control_token.match(text.lstrip())):
        text = text.lstrip()[end.end() :]
    return Observation.of(observer.encode_rendered(text, False, [image for turn in results for image in turn.images]))


def encode_trace(encoder: PromptEncoder, prompt: Chat, turns: Sequence[Turn]) -> Transcript:
    """The turns after a prompt, as the model would have sampled and seen them. The last must be its own."""
    segments: list[Segment] = []
    for is_the_models, run in itertools.groupby(turns, lambda turn: turn.role == "assistant"):
        if is_the_models:
            segments.append(encoder.encode_reply(prompt, "\n".join(turn.text for turn in run)))
        else:
            segments.append(replace(encode_observation(encoder, list(run), closes_turn=False), unprocessed=None))
    return Transcript.of(segments)
