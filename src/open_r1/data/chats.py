"""Building a chat from a question, or tidying one that the data already holds."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from open_r1.data.columns import SEGMENT_KEYS, unpacked
from open_r1.data.jinja_templates import JinjaTemplate, jinja_template
from open_r1.utils.errors import UsageError
from open_r1.utils.files import read_text

Chat = list[dict[str, Any]]
# By kind, "image" or "video": how many a row has. `<video>` is plain text in data that has no video column.
Media = Mapping[str, int]

_R1V = "the thinking process in <think> </think> and final answer (number) in <answer> </answer> tags."
PRESETS = {
    "think": "{question} Reason in <think> </think> tags, then give the final answer in <answer> </answer> tags.",
    "direct": "{question} Answer with a single number or word.",
    "box": "{question} Reason in <think> </think> tags, then give the box as JSON in <answer> </answer> tags.",
    "boxed": "{question} Reason in <think> </think> tags, then give the final answer in \\boxed{}.",
    # Published prompts, to the letter. R1-V trains with two spaces after the question, and scores with one.
    "r1v": f"{{question}}  Output {_R1V}",
    "r1v_geoqa": f"{{question}} Output {_R1V}",
    "r1v_superclevr": f"{{question}} First output {_R1V}",
    "easyr1": (
        "{question} You FIRST think about the reasoning process as an internal monologue and then provide the final "
        "answer. The reasoning process MUST BE enclosed within <think> </think> tags. The final answer MUST BE put in "
        "\\boxed{}."
    ),
}

_QUESTION_MARK = re.compile(r"\{[qQ]uestion\}")  # R1-V and VLM-R1 write it with a capital
_FIELD = re.compile(r"(\\[a-zA-Z]+|[_^])?\{([^\W\d][\w.]*)\}")  # after a LaTeX command, braces are its own
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from|value)["']""")
_LLAVA_ROLES = {"human": "user", "gpt": "assistant"}
_PART_TYPES = {"image_url": "image", "input_image": "image", "video_url": "video", "input_text": "text"}


@dataclass(frozen=True)
class Template:
    """How a question becomes a chat: a preset's name or text with `{question}`, and an optional system prompt.

    With no `question` template, a question gets `think` and a ready chat stays as it is.
    The presets ask for thinking in `think_tag`.
    """

    question: str | None = None
    system_prompt: str | None = None
    think_tag: str = "think"

    def __post_init__(self) -> None:
        if self._jinja is None and not _QUESTION_MARK.search(self.text):
            raise UsageError(
                f"--question_template {self.question!r} is neither a preset ({', '.join(PRESETS)}), "
                "text that contains {question} or Jinja's {{ content }}, nor a .txt or .jinja file of such text."
            )

    @property
    def _jinja(self) -> JinjaTemplate | None:
        return jinja_template(self.text)

    @property
    def name(self) -> str:
        return "think" if self.question is None else self.question

    @property
    def text(self) -> str:
        if self.name not in PRESETS:
            return self.name
        return PRESETS[self.name].replace("think>", f"{self.think_tag}>")

    @functools.cached_property
    def field_names(self) -> list[str]:
        """The columns that it names, beside the question."""
        if self._jinja is not None:
            return self._jinja.columns
        return [name for name in field_names(self.text) if name.lower() != "question"]

    def around(self, question: str, fields: Mapping[str, str]) -> str:
        """Put a question and its row's fields in the template."""
        if self._jinja is not None:
            return self._jinja.render(question, fields)
        return question.join(with_fields(text, fields) for text in _QUESTION_MARK.split(self.text))

    def chat(self, question: str, media: Media) -> Chat:
        return self.ask([{"role": "user", "content": question}], media)

    def ask(self, chat: Chat, media: Media, is_ready: bool = False, fields: Mapping[str, str] | None = None) -> Chat:
        """The chat with its last question in the template, a part for each image and video, and the system prompt."""
        asking = [index for index, message in enumerate(chat) if message["role"] == "user"]
        if asking and not (is_ready and self.question is None):
            last = asking[-1]
            filled = self._filled(chat[last]["content"], media, fields or {})
            chat = [*chat[:last], chat[last] | {"content": filled}, *chat[last + 1 :]]
        chat = place_media(chat, media)
        if self.system_prompt is None:
            return chat
        if chat[0]["role"] == "system":
            raise UsageError("it has a system message of its own, so leave out --system_prompt")
        return [{"role": "system", "content": self.system_prompt}, *chat]

    def _filled(self, content: str | list[dict[str, Any]], media: Media, fields: Mapping[str, str]) -> str:
        question = "".join(part.get("text", f"<{part['type']}>") for part in as_parts(content)).strip()
        # Images that lead the question lead the template too, without LLaVA's line break after each.
        # Under Jinja they stay where they are, as in EasyR1.
        leading = ""
        while self._jinja is None and (mark := _marks(media).match(question)):
            question, leading = question[mark.end() :].lstrip(), leading + mark[0]
        return leading + self.around(question, fields)


def field_names(text: str) -> list[str]:
    """The names that stand in braces."""
    return [name for command, name in _FIELD.findall(text) if not command]


def with_fields(text: str, fields: Mapping[str, str]) -> str:
    """Fill in the `{name}`s. Not with str.format: other braces are text, as are any in a value."""
    return _FIELD.sub(lambda name: name[0] if name[1] else fields.get(name[2], name[0]), text)


def template_text(given: str, folder: Path = Path()) -> str:
    """What `--question_template` means: a file's text, or else what was given."""
    is_file = given.lower().endswith((".txt", ".jinja", ".j2")) and not (_QUESTION_MARK.search(given) or "{{" in given)
    return read_text(folder / Path(given).expanduser()).strip() if is_file else given


def chat_or_text(cell: Any) -> Any:
    """Parse a chat that was saved as text, as in a CSV file. Any other cell stays as it is."""
    return unpacked(cell) if isinstance(cell, str) and _CHAT_AS_TEXT.match(cell) else cell


def tidy_chat(messages: Any, what: str = "prompt") -> tuple[Chat, dict[str, list[Any]]]:
    """A chat with TRL's keys and without Arrow's null fields, and by kind what its parts held inline."""
    chat = [_with_plain_parts(_from_llava(message)) for message in messages] if isinstance(messages, list) else []
    if not chat or not all(_is_message(message) for message in chat):
        raise UsageError(f"its {what} must be text, or a list of messages that each have a role and a content")
    chat = [_without_nulls(message) for message in chat]
    inline: dict[str, list[Any]] = {}
    for message in (message for message in chat if isinstance(message["content"], list)):
        message["content"] = [_without_nulls(part) for part in message["content"]]
        for part in (part for part in message["content"] if part["type"] != "text"):
            part.pop("text", None)
            held = [part.pop(key) for key in (part["type"], "path", "url") if key in part]
            if times := {key: part.pop(key) for key in SEGMENT_KEYS if key in part}:
                held = [{"video": video, **times} for video in held]
            inline.setdefault(part["type"], []).extend(held)
    return chat, inline


def split_reply(dialogue: Chat) -> tuple[Chat, str | None]:
    """Split a dialogue into the turns up to its last question, and the reply that it ends on."""
    if dialogue[-1]["role"] != "assistant":
        return dialogue, None
    return dialogue[:-1], "".join(texts(dialogue[-1:])).strip() or None


def place_media(chat: Chat, media: Media) -> Chat:
    """Give each image and video a part: where the chat already has one, at its mark, or before the user's text."""
    marks = _marks(media)
    has_parts = _parts(chat, "image") or _parts(chat, "video")
    if not (any(media.values()) or has_parts or any(map(marks.search, texts(chat)))):
        return chat
    chat = [
        {**message, "content": [piece for part in as_parts(message["content"]) for piece in _split(part, marks)]}
        for message in chat
    ]
    if media.get("video") and not media["image"] and not _parts(chat, "video"):  # LLaVA-Video marks them <image>
        for part in _parts(chat, "image"):
            part["type"] = "video"
    first_user = next((message for message in chat if message["role"] == "user"), None)
    for kind in ("video", "image"):
        count = media.get(kind, 0)
        if not _parts(chat, kind) and first_user is not None:
            first_user["content"][:0] = [{"type": kind} for _ in range(count)]
        if (parts := len(_parts(chat, kind))) != count:
            raise UsageError(f"its prompt has places for {parts} {kind}(s), but the row holds {count}")
    return chat


def with_parts_added(chat: Chat, parts: Sequence[Any]) -> Chat:
    """The chat with these texts and images at the end of its last message."""
    *earlier, last = chat
    added = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    own = [part for part in as_parts(last["content"]) if part.get("text") != "" or not added]
    return [*earlier, last | {"content": [*own, *added]}]


def without_marks(text: str, media: Media) -> str:
    return _marks(media).sub("", text).strip()


def with_media(prompt: Chat | str, images: Sequence[Any], videos: Sequence[Any] = ()) -> Chat | str:
    """The prompt with each image and video in its part, as TRL shows it to reward functions."""
    if isinstance(prompt, str) or not (images or videos):
        return prompt
    chat = [{**message, "content": [dict(part) for part in as_parts(message["content"])]} for message in prompt]
    for kind, items in (("image", images), ("video", videos)):
        for part, item in zip(_parts(chat, kind), items, strict=True):
            part[kind] = item
    return chat


def as_parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def texts(chat: Chat) -> list[str]:
    return [part["text"] for message in chat for part in as_parts(message["content"]) if part["type"] == "text"]


def with_texts(chat: Chat, replacements: Sequence[str]) -> Chat:
    """The chat with other text in the place of each of its `texts`."""
    new = iter(replacements)

    def replaced(content: Any) -> Any:
        if isinstance(content, str):
            return next(new)
        return [part | {"text": next(new)} if part["type"] == "text" else part for part in content]

    return [message | {"content": replaced(message["content"])} for message in chat]


def _parts(chat: Chat, kind: str) -> list[dict[str, Any]]:
    return [part for message in chat for part in as_parts(message["content"]) if part["type"] == kind]


def _marks(media: Media) -> re.Pattern[str]:
    return re.compile(f"<({'|'.join(media)})>")


def _split(part: dict[str, Any], marks: re.Pattern[str]) -> list[dict[str, Any]]:
    if part["type"] != "text" or not marks.search(part["text"]):
        return [dict(part)]
    pieces = enumerate(marks.split(part["text"]))  # text and kinds take turns
    return [{"type": piece} if index % 2 else {"type": "text", "text": piece} for index, piece in pieces if piece]


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or not message.get("role"):
        return False
    content = message.get("content")
    return isinstance(content, str) or (isinstance(content, list) and all(_is_part(part) for part in content))


def _is_part(part: Any) -> bool:
    return isinstance(part, Mapping) and (
        part.get("type") in ("image", "video") or (part.get("type") == "text" and isinstance(part.get("text"), str))
    )


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    # Chat templates test `"image" in part`, so a null field would turn text into an image.
    return {key: value for key, value in fields.items() if value is not None}


def _with_plain_parts(message: Any) -> Any:
    """Convert OpenAI's and LLaMA-Factory's parts to TRL's."""

    def plain(part: Any) -> Any:
        if not isinstance(part, Mapping) or not isinstance(given := part.get("type"), str):
            return part
        kind, held = _PART_TYPES.get(given, given), (part.get(key) for key in (given, "image_url", "text", "value"))
        if kind == given and part.get("value") is None:
            return part
        value = next((value for value in held if value is not None), None)
        return {"type": kind, kind: value.get("url") if isinstance(value, Mapping) else value}

    has_parts = isinstance(message, Mapping) and isinstance(message.get("content"), list)
    return {**message, "content": list(map(plain, message["content"]))} if has_parts else message


def _from_llava(turn: Any) -> Any:
    if not isinstance(turn, Mapping) or "from" not in turn:
        return turn
    speaker, value = str(turn["from"]).lower(), turn.get("value")
    # VLM-R1's files hold counts and boxes as JSON values.
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    return {"role": _LLAVA_ROLES.get(speaker, speaker), "content": text}
