"""How a prompt describes tools, a turn calls one, and a result comes back.

A chat template that knows tools decides all three. Any other gets the form that Qwen's models are trained on: JSON
in `<tool_call>` tags, and results in `<tool_response>` tags in the user's turn.
"""

import bisect
import copy
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from transformers import ProcessorMixin

from open_r1.data.chats import Chat, as_parts
from open_r1.data.turns import CALL_BLOCK, CALL_END, CALL_START, Turn

_CALL_FORM = f'{CALL_START}{{"name": NAME, "arguments": {{...}}}}{CALL_END}'
_AFTER_A_CALL = re.compile(rf"{CALL_END}\s*(?=(\S.{{,{len(CALL_START) - 1}}}))", re.S)


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    flaw: str | None = None  # why it cannot be read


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

    def end_of_calls(self, tokens: Sequence[int]) -> int | None:
        """How many of a turn's tokens to keep, if it goes on after a call with anything but another call."""
        if not self.schemas:
            return None
        text = self._written(tokens)
        end = next(
            (after.start() for after in _AFTER_A_CALL.finditer(text) if not CALL_START.startswith(after[1])), None
        )
        if end is None:
            return None
        return bisect.bisect_left(range(len(tokens)), end + len(CALL_END), key=lambda n: len(self._written(tokens[:n])))

    def calls(self, tokens: Sequence[int], end: Sequence[int], before: Sequence[int]) -> list[Call]:
        """A turn's calls. `end` is its end token, if it has one, and `before` the tokens that opened it."""
        text = self._written(tokens)
        if self.is_the_templates:
            from trl.chat_template_utils import parse_response

            message = parse_response(self._parser, [*tokens, *end], prefix=list(before), tools=self.schemas)
            if found := message.get("tool_calls"):
                return [_call(call.get("function")) for call in found]
        return [_read(block[1]) for block in CALL_BLOCK.finditer(text)]

    def _written(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    # Results

    def messages(self, turns: Sequence[Turn], as_text: Callable[[str], str] = str) -> Chat:
        """The turns for the template, with a part for each image. Their own text goes through `as_text`."""
        chat: Chat = []
        apart: list[dict[str, Any]] = []  # the images that the template would drop
        for place, turn in enumerate(turns):
            parts = [_text(as_text(part)) if isinstance(part, str) else {"type": "image"} for part in turn.parts]
            ends_results = place + 1 == len(turns) or turns[place + 1].role != "tool"
            if turn.role != "tool":
                chat.append({"role": turn.role, "content": parts or [_text("")]})
            elif self.is_the_templates:
                if not self._shows_a_tools_images:
                    apart += [part for part in parts if part["type"] == "image"]
                    parts = [part for part in parts if part["type"] == "text"]
                chat.append({"role": "tool", "name": as_text(turn.name or "tool"), "content": parts or [_text("")]})
                if apart and ends_results:
                    chat, apart = [*chat, {"role": "user", "content": apart}], []
            elif place and turns[place - 1].role == "tool":
                chat[-1]["content"] += [_text("\n"), *_tagged(parts)]
            else:
                chat.append({"role": "user", "content": _tagged(parts)})
        return chat

    @functools.cached_property
    def _shows_a_tools_images(self) -> bool:
        if not isinstance(self._processor, ProcessorMixin):
            return False
        chat = [{"role": role, "content": [_text(".")]} for role in ("user", "assistant")]
        chat.append({"role": "tool", "name": "tool", "content": [{"type": "image"}, _text(".")]})
        mark = str(getattr(self._processor, "image_token", "<image>"))
        return mark in self._processor.apply_chat_template(chat, tokenize=False)


def _read(written: str) -> Call:
    try:
        return _call(json.loads(written))
    except (ValueError, RecursionError) as error:
        return Call("unknown", {}, f"The call is not JSON ({error!s:.80}). Write {_CALL_FORM}")


def _call(found: Any) -> Call:
    name, arguments = (found.get("name"), found.get("arguments", {})) if isinstance(found, dict) else (None, None)
    if isinstance(name, str) and isinstance(arguments, dict):
        return Call(name, arguments)
    return Call("unknown", {}, f"A call needs a name and an object of arguments. Write {_CALL_FORM}")


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _tagged(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [_text("<tool_response>\n"), *parts, _text("\n</tool_response>")]
