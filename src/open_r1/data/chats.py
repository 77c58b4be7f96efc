"""Building a chat from a question, or tidying one that the data already holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from open_r1.data.example import Chat
from open_r1.errors import UsageError

IMAGE_MARK = "<image>"
QUESTION_MARK = "{question}"
PRESETS = {
    "think": "{question} Reason in <think> </think> tags, then give the final answer in <answer> </answer> tags.",
    "direct": "{question} Answer with a single number or word.",
}


@dataclass(frozen=True)
class Template:
    """How a question becomes a chat: a preset's name or text with `{question}`, and an optional system prompt."""

    question: str = "think"
    system_prompt: str | None = None

    def __post_init__(self) -> None:
        if self.question not in PRESETS and QUESTION_MARK not in self.question:
            raise UsageError(
                f"--question_template {self.question!r} is neither a preset ({', '.join(PRESETS)}) "
                f"nor text that contains {QUESTION_MARK}."
            )

    def chat(self, question: str, image_count: int) -> Chat:
        # Not str.format: braces in a template or a question are text.
        text = PRESETS.get(self.question, self.question).replace(QUESTION_MARK, question)
        return self.with_system_prompt(place_images([{"role": "user", "content": text}], image_count))

    def with_system_prompt(self, chat: Chat) -> Chat:
        if self.system_prompt is None:
            return chat
        if chat[0]["role"] == "system":
            raise UsageError("it has a system message of its own, so leave out --system_prompt")
        return [{"role": "system", "content": self.system_prompt}, *chat]


def tidy_chat(messages: Any) -> tuple[Chat, list[Any]]:
    """A chat without Arrow's null fields, and the images that its parts held inline."""
    if not isinstance(messages, list) or not messages or not all(_is_message(message) for message in messages):
        raise UsageError("its prompt must be text, or a list of messages that each have a role and a content")
    chat = [_without_nulls(message) for message in messages]
    inline_images = []
    for message in chat:
        if isinstance(message["content"], list):
            message["content"] = [_without_nulls(part) for part in message["content"]]
            for part in message["content"]:
                if part["type"] == "image":
                    inline_images += [part.pop(key) for key in ("image", "path") if key in part]
    return chat, inline_images


def place_images(chat: Chat, image_count: int) -> Chat:
    """Give each image a part: where the chat already has one, at an `<image>` mark, or before the user's text."""
    if image_count == 0 and not any(IMAGE_MARK in text for text in texts(chat)) and not _image_parts(chat):
        return chat
    chat = [
        {**message, "content": [piece for part in as_parts(message["content"]) for piece in _split_at_marks(part)]}
        for message in chat
    ]
    first_user = next((message for message in chat if message["role"] == "user"), None)
    if not _image_parts(chat) and first_user is not None:
        first_user["content"][:0] = [{"type": "image"} for _ in range(image_count)]
    if (places := len(_image_parts(chat))) != image_count:
        raise UsageError(f"its prompt has places for {places} image(s), but the row holds {image_count}")
    return chat


def with_images(prompt: Chat | str, images: Sequence[Any]) -> Chat | str:
    """The prompt with each image in its part, as TRL shows it to reward functions."""
    if isinstance(prompt, str) or not images:
        return prompt
    chat = [{**message, "content": [dict(part) for part in as_parts(message["content"])]} for message in prompt]
    for part, image in zip(_image_parts(chat), images, strict=True):
        part["image"] = image
    return chat


def as_parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def texts(chat: Chat) -> list[str]:
    return [part["text"] for message in chat for part in as_parts(message["content"]) if part["type"] == "text"]


def _image_parts(chat: Chat) -> list[dict[str, Any]]:
    return [part for message in chat for part in as_parts(message["content"]) if part["type"] == "image"]


def _split_at_marks(part: dict[str, Any]) -> list[dict[str, Any]]:
    if part["type"] != "text" or IMAGE_MARK not in part["text"]:
        return [part]
    parts: list[dict[str, Any]] = []
    for text in part["text"].split(IMAGE_MARK):
        parts += [{"type": "text", "text": text}] if text else []
        parts.append({"type": "image"})
    return parts[:-1]


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or not message.get("role"):
        return False
    content = message.get("content")
    return isinstance(content, str) or (isinstance(content, list) and all(_is_part(part) for part in content))


def _is_part(part: Any) -> bool:
    return isinstance(part, Mapping) and (
        part.get("type") == "image" or (part.get("type") == "text" and isinstance(part.get("text"), str))
    )


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    # Chat templates test `"image" in part`, so a null field would turn text into an image.
    return {key: value for key, value in fields.items() if value is not None}
