"""A row with its images and videos decoded and its prompt encoded. Training and evaluation both load rows here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from open_r1.data.chats import with_media
from open_r1.data.example import Example
from open_r1.data.images import load_image
from open_r1.data.turns import Turn
from open_r1.data.videos import Clip
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.marks import decode_reply
from open_r1.modeling.observations import encode_trace
from open_r1.modeling.prompt import Prompt
from open_r1.modeling.spill import Spill
from open_r1.modeling.spilled_image import spilled_image
from open_r1.modeling.tool_format import ToolFormat


@dataclass(frozen=True, eq=False)
class LoadedRow:
    example: Example
    images: list[Image.Image]
    prompt: Prompt
    reward_columns: dict[str, Any]  # the row as reward functions get it
    replies: Sequence[Sequence[int]] = ()  # the tokens of `example.replies`
    videos: Sequence[Clip] = ()
    opening: str = ""  # of every reply, which the chat template wrote
    is_altered: bool = False  # a user's code gave it another prompt or other images than the dataset's
    tools: ToolFormat | None = None  # that its prompt describes

    def reply_text(self, tokenizer: Any, token_ids: Sequence[int]) -> str:
        return self.opening + decode_reply(tokenizer, token_ids)

    @property
    def reward_prompt(self) -> Any:
        return with_media(self.example.prompt, self.images, self.videos)

    def spilled(self, spill: Spill) -> "LoadedRow":
        """The row with its pixels in `spill`, as far as they do not fit in a batch's memory."""
        known: dict[int, Image.Image] = {}  # by `id`: one image is in several of the fields

        def image(original: Any) -> Any:
            if isinstance(original, Image.Image) and id(original) not in known:
                known[id(original)] = spilled_image(original, spill)
            return known.get(id(original), original)

        images = list(map(image, self.images))
        videos = [replace(clip, frames=list(map(image, clip.frames))) for clip in self.videos]
        columns = self.reward_columns | {"images": images, "videos": videos}
        if "image" in columns:
            columns["image"] = images if isinstance(columns["image"], list) else image(columns["image"])
        example = replace(self.example, images=tuple(map(image, self.example.images)))
        prompt = self.prompt.spilled(spill, image)
        return replace(self, example=example, images=images, prompt=prompt, reward_columns=columns, videos=videos)


def load_row(example: Example, encoder: PromptEncoder, column_names: Sequence[str]) -> LoadedRow:
    """Decode and encode a row. `column_names` are the whole dataset's, since a JSONL row can leave some out."""
    with example.place.named_in_errors():
        images = [load_image(image) for image in example.images]
        videos = [encoder.load_video(video) for video in example.videos]
        prompt = encoder.encode(example.prompt, images, videos)
        replies = _replies(example, encoder)
    columns = {name: example.columns.get(name) for name in column_names}
    if "image" in columns:
        columns["image"] = images if isinstance(columns["image"], list) else next(iter(images), None)
    columns |= {
        "question_text": example.question,
        "option_texts": list(example.options),
        "task": example.columns.get("task"),
        "images": images,
        "videos": videos,
        "original_image_sizes": [image.size for image in images],
        "seen_image_sizes": [encoder.seen_size(image.size) for image in images],
    }
    if encoder.habits.box_order_for(example) == "yx":
        columns["box_order"] = "yx"
    opening = encoder.opened_thinking(example.prompt)
    return LoadedRow(example, images, prompt, columns, replies, videos, opening, tools=encoder.tools)


def _replies(example: Example, encoder: PromptEncoder) -> list[Sequence[int]]:
    if not example.earlier_turns or isinstance(example.prompt, str):
        return [encoder.encode_reply(example.prompt, reply) for reply in example.replies]
    turns = [*(turn.loaded() for turn in example.earlier_turns), Turn("assistant", example.replies)]
    return [encode_trace(encoder, example.prompt, turns)]
