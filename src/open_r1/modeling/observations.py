"""From a tool's result to the tokens that stand between two of the model's turns.

Only those are ever rendered and tokenized. Doing so with the whole history would change the sampled tokens, and some
templates drop earlier thinking.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from open_r1.data.chats import Chat
from open_r1.data.turns import Turn
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.marks import RESULT_START, open_thinking
from open_r1.modeling.prompt import Observation, Prompt, Segment, Transcript
from open_r1.modeling.tool_format import after_calls
from open_r1.utils.errors import UsageError

_REPLY = "REPLY"
_OPENING_TOKENS = 16
_ASKED, _SAID = {"role": "user", "content": "ASK"}, {"role": "assistant", "content": _REPLY}


def encode_observation(encoder: PromptEncoder, results: Sequence[Turn], end: int | None) -> Observation:
    """Encode the results that follow a turn. `end` is that turn's end token, or None to add the template's."""
    assert encoder.tools is not None
    observer = encoder.for_observations
    messages = encoder.tools.messages(results, observer.literals.broken)
    follows_calls = _follows_calls(encoder, results)
    reply: dict[str, Any] = _SAID
    if follows_calls:
        reply, messages = after_calls(messages, last_argument=_REPLY)
    _, found, text = observer.apply_template([_ASKED, reply, *messages], add_generation_prompt=True).partition(_REPLY)
    if not found:
        raise UsageError("The chat template leaves earlier replies out of a prompt, so it cannot take several turns.")
    if follows_calls and (end_of_call := observer.literals.control_token.search(text)):
        text = text[end_of_call.end() :]
    first = observer.literals.control_token.match(text.lstrip())
    if first and end is not None and (not follows_calls or end == observer.tokenizer.convert_tokens_to_ids(first[0])):
        text = text.lstrip()[first.end() :]
    encoded = observer.encode_rendered(text, False, [image for turn in results for image in turn.images])
    return Observation.of(encoded, encoder.placeholder_ids)


def _follows_calls(encoder: PromptEncoder, results: Sequence[Turn]) -> bool:
    """Whether the results stand inside the turn that called for them."""
    assert encoder.tools is not None
    return results[0].role == "tool" and encoder.tools.is_the_templates and encoder.tools.shows_results_only_after_calls


def opened_by(observation: Prompt, tokenizer: Any) -> str:
    """The `<think>` that the template opens after a result. It belongs to the next turn."""
    return open_thinking(tokenizer.decode(observation.token_ids[-_OPENING_TOKENS:]))


def encode_trace(encoder: PromptEncoder, prompt: Chat, turns: Sequence[Turn]) -> Transcript:
    """Encode the turns after a prompt, as the model would have sampled and seen them. The last must be its own."""
    segments: list[Segment] = []
    reply, is_thinking = [encoder.tokenizer.eos_token_id], False
    for is_the_models, run in itertools.groupby(turns, lambda turn: turn.role == "assistant"):
        if is_the_models:
            segments.append(reply := encoder.encode_reply(prompt, "\n".join(turn.text for turn in run), is_thinking))
            continue
        if _follows_calls(encoder, results := list(run)):
            reply[-1] = encoder.tokenizer.convert_tokens_to_ids(RESULT_START)
        segments.append(observation := replace(encode_observation(encoder, results, reply[-1]), unprocessed=None))
        is_thinking = bool(opened_by(observation, encoder.tokenizer))
    return Transcript.of(segments)
