"""How a prompt describes tools, a turn calls one, and a result comes back.

A chat template that knows tools decides all three. Any other gets the form that Qwen's models are trained on: JSON
in `<tool_call>` tags, and results in `<tool_response>` tags in the user's turn.
"""

import bisect
import copy
import functools
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from transformers import ProcessorMixin

from open_r1.data.chats import Chat, as_parts
from open_r1.data.turns import CALL_BLOCK, CALL_END, CALL_START, Turn
from open_r1.modeling.marks import as_tags, mark_ids

_CALL_FORM = f'{CALL_START}{{"name": NAME, "arguments": {{...}}}}{CALL_END}'
_THINKING = re.compile(r"<(think|thinking)>.*?(?:</\1>|\Z)", re.S)
_MAX_NESTING = 100  # of brackets. A model in a loop can exhaust a parser's stack


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    flaw: str | None = None  # why it cannot be read


_OTHER_FORMS = ("call:", "<function")  # Gemma 4's and Qwen3.5's
_UNREADABLE = Call("unknown", {}, "The call cannot be read. Check its name, brackets and quotes.")


class ToolFormat:
    def __init__(self, processor: Any, schemas: Sequence[Mapping[str, Any]] = ()) -> None:
        self.schemas = list(schemas)
        self._processor = processor
        self._tokenizer = getattr(processor, "tokenizer", processor)

    @functools.cached_property
    def _parser(self) -> Any:
        """A tokenizer that reads the template's own calls. None unless it has those, and TRL knows their form."""
        from trl.chat_template_utils import add_response_schema, supports_tool_calling

        if not supports_tool_calling(self._processor):
            return None
        parser = copy.deepcopy(self._tokenizer)  # or its schema would be saved with the model
        parser.chat_template = self._processor.chat_template
        try:
            return parser if getattr(parser, "response_template", None) else add_response_schema(parser)
        except ValueError:  # TRL does not know the template, so our own form is used
            return None

    @property
    def is_the_templates(self) -> bool:
        return self._parser is not None

    # The prompt

    def described_in(self, chat: Chat) -> tuple[Chat, dict[str, Any]]:
        """The chat and the template's options with which a prompt describes the tools."""
        if not self.schemas or self.is_the_templates:
            return chat, {"tools": self.schemas} if self.schemas else {}
        listed = "\n".join(json.dumps(schema["function"], ensure_ascii=False) for schema in self.schemas)
        text = f"You have these tools:\n{listed}\nTo use one, write {_CALL_FORM}"
        if chat[0]["role"] != "system":
            return [{"role": "system", "content": text}, *chat], {}
        content = [*as_parts(chat[0]["content"]), {"type": "text", "text": f"\n\n{text}"}]
        return [chat[0] | {"content": content}, *chat[1:]], {}

    # Calls

    def may_run_past_a_call(self, tail: Sequence[int]) -> bool:
        """Whether a turn that ends on these tokens is worth an `end_of_calls`."""
        return bool(self.schemas) and any(map(_runs_on, self._written(tail).split(CALL_END)[1:]))

    def end_of_calls(self, tokens: Sequence[int], opening: str = "") -> int | None:
        """How many of a turn's tokens to keep, if it goes on after a call with anything but another call."""
        text = self._outside_thinking(tokens, opening) if self.schemas else ""
        if not (end := next((block.end() for block in CALL_BLOCK.finditer(text) if _runs_on(text[block.end() :])), 0)):
            return None
        return bisect.bisect_left(range(len(tokens)), end, key=lambda count: len(self._written(tokens[:count])))

    def calls(self, tokens: Sequence[int], end: Sequence[int], before: Sequence[int], opening: str = "") -> list[Call]:
        """Parse a turn's calls. `end` is its end token, if it has one, and `before` the tokens that opened it."""
        blocks = [block[1] for block in CALL_BLOCK.finditer(self._outside_thinking(tokens, opening))]
        if self.is_the_templates and not _is_too_deep(self._written(tokens)):
            from trl.chat_template_utils import parse_response

            message = parse_response(self._parser, [*tokens, *end], prefix=list(before), tools=self.schemas)
            if found := message.get("tool_calls"):
                return [_call(call.get("function")) for call in found]
        # A template's own form may be another than JSON, and then no advice on JSON would help.
        is_json = [not self.is_the_templates or not block.lstrip().startswith(_OTHER_FORMS) for block in blocks]
        return [_read(block) if as_json else _UNREADABLE for block, as_json in zip(blocks, is_json, strict=True)]

    def _outside_thinking(self, tokens: Sequence[int], opening: str) -> str:
        """The text, with its thinking dotted out: a call that the model only thinks about is none."""
        return _THINKING.sub(lambda thinking: "." * len(thinking[0]), opening + self._written(tokens))[len(opening) :]

    def _written(self, tokens: Sequence[int]) -> str:
        text = self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return as_tags(text) if mark_ids(self._tokenizer) else text

    # Results

    def messages(self, turns: Sequence[Turn], as_text: Callable[[str], str] = str) -> Chat:
        """The turns for the template, with a part for each image. Their own text goes through `as_text`."""
        chat: Chat = []
        apart: list[dict[str, Any]] = []  # the images that the template would drop
        for index, turn in enumerate(turns):
            parts = _parts(turn, as_text)
            ends_results = index + 1 == len(turns) or turns[index + 1].role != "tool"
            if turn.role != "tool":
                chat.append({"role": turn.role, "content": parts or [_text("")]})
            elif self.is_the_templates:
                if not self._shows_a_tools_images:
                    apart += [part for part in parts if part["type"] == "image"]
                    parts = [part for part in parts if part["type"] == "text"]
                chat.append({"role": "tool", "name": as_text(turn.name or "tool"), "content": parts or [_text("")]})
                if apart and ends_results:
                    chat, apart = [*chat, {"role": "user", "content": apart}], []
            elif index and turns[index - 1].role == "tool":
                chat[-1]["content"] += [_text("\n"), *_tagged(parts)]
            else:
                chat.append({"role": "user", "content": _tagged(parts)})
        return chat

    @functools.cached_property
    def _shows_a_tools_images(self) -> bool:
        if not isinstance(self._processor, ProcessorMixin):
            return False
        mark = str(getattr(self._processor, "image_token", "<image>"))
        return mark in self._with_a_result([{"type": "image"}, _text(".")], self.shows_results_only_after_calls)

    @functools.cached_property
    def shows_results_only_after_calls(self) -> bool:
        """Whether the template drops a result that is not inside the turn that called for it, as Gemma 4's does."""
        content = [_text("RESULT")] if isinstance(self._processor, ProcessorMixin) else "RESULT"
        return "RESULT" not in self._with_a_result(content, is_called_for=False)

    def _with_a_result(self, content: Any, is_called_for: bool) -> str:
        words = "." if isinstance(content, str) else [_text(".")]
        asked, reply = ({"role": role, "content": words} for role in ("user", "assistant"))
        results = [{"role": "tool", "name": "tool", "content": content}]
        if is_called_for:
            reply, results = after_calls(results, "argument")
        return self._processor.apply_chat_template([asked, reply, *results], tokenize=False)


def after_calls(messages: Chat, last_argument: str) -> tuple[dict[str, Any], Chat]:
    """A reply that calls for each of the results, and the messages with those calls' ids."""
    linked = [message | {"tool_call_id": str(index)} for index, message in enumerate(messages)]
    calls: list[dict[str, Any]] = [
        {"type": "function", "id": one["tool_call_id"], "function": {"name": one["name"], "arguments": {}}}
        for one in linked
        if one["role"] == "tool"
    ]
    calls[-1]["function"]["arguments"] = {last_argument: 0}
    return {"role": "assistant", "content": [], "tool_calls": calls}, linked


def _runs_on(after_a_call: str) -> bool:
    return not CALL_START.startswith(after_a_call.lstrip()[: len(CALL_START)])


def _is_too_deep(text: str) -> bool:
    steps = (1 if bracket in "[{" else -1 for bracket in re.findall(r"[\[\]{}]", text))
    return max(itertools.accumulate(steps, lambda depth, step: max(depth + step, 0), initial=0)) > _MAX_NESTING


def _read(written: str) -> Call:
    if _is_too_deep(written):
        return Call("unknown", {}, f"The call is nested too deeply. Write {_CALL_FORM}")
    try:
        return _call(json.loads(written))
    except ValueError as error:
        return Call("unknown", {}, f"The call is not JSON ({error!s:.80}). Write {_CALL_FORM}")


def _call(found: Any) -> Call:
    name, arguments = (found.get("name"), found.get("arguments") or {}) if isinstance(found, dict) else (None, None)
    if isinstance(name, str) and isinstance(arguments, dict):
        return Call(name, arguments)
    return Call("unknown", {}, f"A call needs a name and an object of arguments. Write {_CALL_FORM}")


def _parts(turn: Turn, as_text: Callable[[str], str]) -> list[dict[str, Any]]:
    """Turn a turn into chat parts. Adjacent texts are joined first, since a control token could span them."""
    runs = itertools.groupby(turn.parts, lambda part: isinstance(part, str))
    return [
        part
        for is_text, run in runs
        for part in ([_text(as_text("".join(run)))] if is_text else [{"type": "image"} for _ in run])
    ]


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _tagged(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [_text("<tool_response>\n"), *parts, _text("\n</tool_response>")]
