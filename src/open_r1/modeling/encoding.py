"""From a chat, its images and its videos to a `Prompt`. Training and evaluation both encode through here."""

import copy
import functools
import itertools
import math
import re
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from transformers import GenerationConfig, PreTrainedConfig, ProcessorMixin

from open_r1.data.chats import Chat, as_parts, texts
from open_r1.data.videos import Clip, ClipShape, VideoSettings, VideoSource
from open_r1.modeling.habits import Habits
from open_r1.modeling.literals import Literals
from open_r1.modeling.loading import context_length
from open_r1.modeling.marks import as_tags, mark_ids, open_thinking, with_marks
from open_r1.modeling.prompt import Prompt, Unprocessed
from open_r1.modeling.sizing import PatchGridSizing, resized, sizing_for, within_aspect
from open_r1.modeling.tool_format import ToolFormat
from open_r1.utils.errors import UsageError

_TOKEN_INPUTS = ("mm_token_type_ids", "token_type_ids")
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")
_ONE_IMAGE: Chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "."}]}]
_ONE_VIDEO: Chat = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "."}]}]
_READ_VIDEO = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_PRINTED_PARTS = "[{'type': 'text', 'text': "
_NEVER_SHRUNK = 2**20  # pixels
_AS_THEY_ARE = {"do_resize": False, "do_sample_frames": False, "cap_pixels_per_frame": False}  # for our own frames


class _ReplyFrame(NamedTuple):
    """What the chat template puts around a reply."""

    opening: str = ""  # the end of every prompt
    space: str = ""  # which the model writes itself, as after SmolVLM's "Assistant:"
    end: int | None = None


class PromptEncoder:
    def __init__(
        self,
        processor: Any,
        config: PreTrainedConfig,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        video: VideoSettings | None = None,
    ) -> None:
        self.video = video or VideoSettings()
        self.tools: ToolFormat | None = None  # set where completions have several turns
        self.processor = processor
        self.takes_images = isinstance(processor, ProcessorMixin)
        self.tokenizer = processor.tokenizer if self.takes_images else processor
        self.placeholder_ids = tuple(i for name in _PLACEHOLDERS if (i := getattr(config, name, None)) is not None)
        self._chat_template_kwargs = dict(chat_template_kwargs or {})
        self.model_type, self.context_length = config.model_type, context_length(config)
        self._sizing = sizing_for(processor, config)
        self._tokens_by_size_class: dict[Hashable, int] = {}
        self.literals = Literals(self.tokenizer, self.placeholder_ids)
        _check_pixel_limits(min_pixels, max_pixels)
        if min_pixels is not None or max_pixels is not None:
            self._sizing.limit(min_pixels, max_pixels)
        if self.model_type in _READ_VIDEO:
            self.frame_size((1, 1))  # refuses a limit that is too small

    def encode(self, prompt: Chat | str, images: Sequence[Image.Image] = (), videos: Sequence[Clip] = ()) -> Prompt:
        """Render and process a prompt. `videos` come from `load_video`, which sizes their frames for the model."""
        return self.encode_rendered(*self.render(prompt), images, videos)

    def encode_rendered(
        self, text: str, add_special_tokens: bool, images: Sequence[Image.Image] = (), videos: Sequence[Clip] = ()
    ) -> Prompt:
        """Process text that the chat template has made."""
        options: dict[str, Any] = {"add_special_tokens": add_special_tokens, "return_tensors": "pt"}
        given = None
        if images or videos:
            given = self._unprocessed(functools.partial(self._unexpanded_ids, text, add_special_tokens), images, videos)
            options |= copy.deepcopy(dict(given.options)) | ({"images": [given.images]} if images else {})
            if videos:
                options["videos"] = [frames for frames, _ in given.videos]
                options["videos_kwargs"]["video_metadata"] = [metadata for _, metadata in given.videos]
        inputs = dict(self.processor(text=[text], **options))
        inputs.pop("attention_mask", None)
        token_ids = inputs.pop("input_ids")[0]
        token_inputs = {name: inputs.pop(name)[0] for name in _TOKEN_INPUTS if name in inputs}
        return self.literals.restored(Prompt(token_ids, token_inputs, inputs if given else {}, given), text)

    def offering(self, tools: ToolFormat | None) -> "PromptEncoder":
        """Return an encoder on the same processor, whose prompts describe these tools."""
        encoder = copy.copy(self)
        encoder.tools = tools
        vars(encoder).pop("_template_length", None)
        return encoder

    @functools.cached_property
    def for_observations(self) -> "PromptEncoder":
        """A copy for the thread that samples, to which every added tag is a control token, as `<tool_call>` is."""
        encoder = self.offering(None)
        encoder.processor = processor = copy.deepcopy(self.processor)
        encoder.tokenizer = tokenizer = processor.tokenizer if self.takes_images else processor
        tags = [i for i, token in tokenizer.added_tokens_decoder.items() if re.fullmatch("<.+>", token.content)]
        encoder.literals = Literals(tokenizer, [*self.placeholder_ids, *tags])
        return encoder

    def load_video(self, source: VideoSource) -> Clip:
        return self.video.load(source, self.frame_size)

    def frame_size(self, size: tuple[int, int]) -> tuple[int, int]:
        return self._grid.frame_size(*within_aspect(*size), self.video.max_frame_pixels, self.video.min_frame_pixels)

    def shown(self, prompt: Prompt) -> str:
        """A prompt's tokens as text, with each run of placeholders counted."""
        pieces = []
        for is_placeholder, run in itertools.groupby(prompt.token_ids.tolist(), self.placeholder_ids.__contains__):
            ids = list(run)
            pieces.append(
                f"{self.tokenizer.decode(ids[:1])}×{len(ids)}" if is_placeholder else self.tokenizer.decode(ids)
            )
        return "".join(pieces)

    def image_limits(self) -> dict[str, Any]:
        """The options that make another copy of the checkpoint's processor size images as this one does."""
        return self._sizing.options()

    def seen_size(self, size: tuple[int, int]) -> tuple[int, int]:
        return self._sizing.seen_size(*within_aspect(*size)) or size

    @property
    def sizes_images_alone(self) -> bool:
        """Whether an image has the same tokens whichever others its prompt holds."""
        return self._sizing.adds_up(2)

    def shrunk(self, image: Image.Image) -> Image.Image:
        """Scale a large image down to about what the processor would keep of it."""
        size = self._sizing.sufficient_size(*image.size)
        if image.width * image.height <= max(2 * math.prod(size), _NEVER_SHRUNK):
            return image
        return image.resize(size, Image.Resampling.BICUBIC)

    def length(
        self, prompt: Chat | str, image_sizes: Sequence[tuple[int, int]], videos: Sequence[ClipShape] = ()
    ) -> int:
        """Compute `len(encode(...))` from sizes alone, so that a whole dataset can be measured quickly."""
        image_sizes = [within_aspect(*size) for size in image_sizes]
        is_known = self._sizing.adds_up(len(image_sizes)) and not self.literals.occur_in(prompt)
        if not is_known or any(self._sizing.size_class(*size) is None for size in image_sizes):
            clips = [video.blank(self.frame_size(video.size)) for video in videos]
            return len(self.encode(prompt, [Image.new("RGB", size) for size in image_sizes], clips))
        visual = sum(map(self._image_tokens, image_sizes)) + sum(map(self._video_tokens, videos))
        return self.text_length(prompt) + visual

    def surely_fits(
        self, prompt: Chat | str, image_sizes: Sequence[tuple[int, int]], videos: Sequence[ClipShape], reply: str = ""
    ) -> bool:
        """Whether these fit the context even if every byte is a token. Most rows do, and need not be tokenized."""
        if self.context_length is None:
            return True
        words = prompt if isinstance(prompt, str) else str(prompt)  # its keys outweigh the marks around a turn
        bound = len((words + reply).encode(errors="replace")) + self._template_length
        for size in (within_aspect(*size) for size in image_sizes):
            if isinstance(self._sizing, PatchGridSizing):
                bound += math.prod(self._sizing.seen_size(*size)) // self._sizing.cell**2
            elif self._sizing.adds_up(len(image_sizes)) and self._sizing.size_class(*size) is not None:
                bound += self._image_tokens(size)
            else:
                bound += math.ceil(self._tokens_of_a_megapixel * max(math.prod(size) / 2**20, 1))
        for video in videos:  # a token for each cell of each frame is twice what it takes
            bound += video.frames * (math.prod(self.frame_size(video.size)) // self._grid.cell**2 + 8)
        return bound < self.context_length

    @functools.cached_property
    def _tokens_of_a_megapixel(self) -> int:
        """The most tokens that a megapixel takes, square, wide or tall, where the processor's rule is not known."""
        sizes = ((1024, 1024), (2048, 512), (512, 2048))
        return max(len(self.encode(_ONE_IMAGE, [Image.new("RGB", size)])) for size in sizes)

    @functools.cached_property
    def _template_length(self) -> int:
        return 2 if self.processor.chat_template is None else self.text_length([{"role": "user", "content": "."}])

    def check(self, prompt: Chat | str, image_sizes: Sequence[tuple[int, int]], videos: Sequence[Any] = ()) -> None:
        """Refuse a prompt that the model could not read."""
        if videos and self.model_type not in _READ_VIDEO:
            raise UsageError(f"it has a video, which works with {', '.join(_READ_VIDEO)} and not {self.model_type}")
        if image_sizes and not self.takes_images:
            raise UsageError("it has an image, but the model reads text only")
        if isinstance(prompt, str) and self.tools is not None:
            raise UsageError("its prompt is plain text, and turns need a chat. Set --question_template")
        if not isinstance(prompt, str) and self.processor.chat_template is None:
            raise UsageError("the checkpoint has no chat template to build its prompt with. Use an instruct model")

    def smallest_image_prompt(self) -> Prompt:
        return self.offering(None).encode(_ONE_IMAGE, [Image.new("RGB", (56, 56))])

    def end_token_ids(self, generation_config: GenerationConfig) -> tuple[int, ...]:
        """Every token that ends a completion: the tokenizer's, the checkpoint's and the chat template's."""
        declared = generation_config.eos_token_id
        ids = [self.tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
        return tuple(dict.fromkeys(i for i in (*ids, self._reply_frame.end) if i is not None))

    @functools.cached_property
    def habits(self) -> Habits:
        """How the model writes: as its family does, unless a checkpoint or a run sets this."""
        return Habits.of_family(self.model_type, str(self.processor.chat_template), self.skips_thinking([]))

    def opened_thinking(self, prompt: Chat | str) -> str:
        """The `<think>` that the prompt ends on, as a thinking model's does. It belongs to the reply."""
        return open_thinking(prompt if isinstance(prompt, str) else self._reply_frame.opening)

    def skips_thinking(self, prompt: Chat | str) -> bool:
        """Whether the chat template writes an empty `<think>` block, as some do with thinking off."""
        return not isinstance(prompt, str) and as_tags(self._reply_frame.opening).rstrip().endswith("</think>")

    def encode_reply(self, prompt: Chat | str, reply: str, is_thinking: bool = False) -> list[int]:
        """The tokens that the model would sample to give this reply, through its end token.

        `is_thinking` says that a tool's result, and not the prompt, has opened the reply's `<think>`.
        """
        if isinstance(prompt, str):
            return [*self.literals.as_text(reply), self.tokenizer.eos_token_id]
        frame, reply = self._reply_frame, reply.strip()
        if is_thinking or self.opened_thinking(prompt):
            reply = reply.removeprefix("<think>").lstrip()
        reply, thinks = frame.space + reply, bool(self._chat_template_kwargs.get("enable_thinking"))
        reply, *marked = with_marks(reply, thinks) if mark_ids(self.tokenizer) else [reply]
        # After the prompt's ending, since some tokenizers spell the first word of a text differently.
        before, joined = self._opening_ids, self.literals.as_text(frame.opening + reply)
        ids = joined[len(before) :] if joined[: len(before)] == before else self.literals.as_text(reply)
        for mark, text in zip(marked[::2], marked[1::2], strict=True):
            ids += [self.tokenizer.convert_tokens_to_ids(mark), *self.literals.as_text(text)]
        return [*ids, self.tokenizer.eos_token_id if frame.end is None else frame.end]

    @functools.cached_property
    def _opening_ids(self) -> list[int]:
        return self.literals.as_text(self._reply_frame.opening)

    @functools.cached_property
    def _reply_frame(self) -> _ReplyFrame:
        if self.processor.chat_template is None:
            return _ReplyFrame()
        chat = [{"role": "user", "content": "ASK"}, {"role": "assistant", "content": "REPLY"}]
        opening = self.apply_template(chat[:1], add_generation_prompt=True)
        before, _, after = self.apply_template(chat, add_generation_prompt=False).rpartition("REPLY")
        if not after.strip():  # GLM's turn has no end token, and ends as the user's begins
            after = self.apply_template([*chat, chat[0]], add_generation_prompt=False).rpartition("REPLY")[2]
        space, end = before.removeprefix(opening), self.literals.control_token.match(after.lstrip())
        return _ReplyFrame(
            opening.rpartition("ASK")[2],
            space if space.isspace() else "",
            end and self.tokenizer.convert_tokens_to_ids(end[0]),
        )

    def render(self, prompt: Chat | str) -> tuple[str, bool]:
        """The text to tokenize, and whether the tokenizer adds its own special tokens, as transformers decides it."""
        is_plain, start = isinstance(prompt, str), self.tokenizer.bos_token
        text = prompt if isinstance(prompt, str) else self.apply_template(self.literals.disguised(prompt), True)
        return text, (is_plain or self.takes_images) and not (start and text.startswith(start))

    def apply_template(self, chat: Chat, add_generation_prompt: bool) -> str:
        chat, options = (chat, {}) if self.tools is None else self.tools.described_in(chat)
        options = self._chat_template_kwargs | options | {"add_generation_prompt": add_generation_prompt}

        def rendered(as_strings: Container[str]) -> str:
            messages = [self._for_template(message, message["role"] in as_strings) for message in chat]
            return self.processor.apply_chat_template(messages, tokenize=False, **options)

        # GLM's template and Gemma 4's first ones take parts from the user alone, and would print the others' lists.
        text = rendered(())
        is_printed = text.count(_PRINTED_PARTS) > sum(said.count(_PRINTED_PARTS) for said in texts(chat))
        return rendered(("system", "assistant")) if is_printed else text

    def _for_template(self, message: Mapping[str, Any], as_string: bool) -> dict[str, Any]:
        """Give a message the content that its template takes: parts for a processor, and a string for a tokenizer."""
        parts, text = as_parts(message["content"]), "".join(texts([dict(message)]))
        is_text = all(part["type"] == "text" for part in parts)
        if not self.takes_images or (as_string and is_text):
            return {**message, "content": text}
        # Gemma 3's reads only the first part of a system message.
        return {**message, "content": as_parts(text) if is_text and message["role"] == "system" else parts}

    def text_length(self, prompt: Chat | str) -> int:
        text, add_special_tokens = self.render(prompt)
        return len(self.tokenizer(self._sizing.spaced(text), add_special_tokens=add_special_tokens)["input_ids"])

    def _image_tokens(self, size: tuple[int, int]) -> int:
        size_class = self._sizing.size_class(*size)
        if size_class not in self._tokens_by_size_class:
            expanded = len(self.encode(_ONE_IMAGE, [Image.new("RGB", size)]))
            self._tokens_by_size_class[size_class] = expanded - self.text_length(_ONE_IMAGE)
        return self._tokens_by_size_class[size_class]

    def _video_tokens(self, video: ClipShape) -> int:
        """The tokens that a video adds to a prompt.

        The processor makes what stands around the frames, such as Qwen3-VL's times, for frames of one token.
        """
        cell = self._grid.cell
        expanded = len(self.encode(_ONE_VIDEO, videos=[video.blank((cell, cell))]))
        further = video.frames // 2 * (math.prod(self.frame_size(video.size)) // cell**2 - 1)
        return expanded - self.text_length(_ONE_VIDEO) + further

    @property
    def _grid(self) -> PatchGridSizing:
        assert isinstance(self._sizing, PatchGridSizing)
        return self._sizing

    def _unexpanded_ids(self, text: str, add_special_tokens: bool) -> list[int]:
        encoded = self._tokenizer_copy([text], add_special_tokens=add_special_tokens, return_tensors="pt")
        return self.literals.restored(Prompt(encoded["input_ids"][0]), text).token_ids.tolist()

    @functools.cached_property
    def _tokenizer_copy(self) -> Any:
        """A tokenizer for the thread that samples. On the loading thread, the processor may set padding."""
        return copy.deepcopy(self.tokenizer)

    def _unprocessed(
        self, tokenize: Callable[[], list[int]], images: Sequence[Image.Image], videos: Sequence[Clip]
    ) -> Unprocessed:
        fitted, options = self._sizing.fit([resized(image, within_aspect(*image.size)) for image in images])
        if not videos:
            return Unprocessed(tokenize, fitted, options)
        options = {"images_kwargs": options, "videos_kwargs": dict(_AS_THEY_ARE)}
        return Unprocessed(tokenize, fitted, options, list(map(_with_metadata, videos)))


def _with_metadata(clip: Clip) -> tuple[np.ndarray, dict[str, Any]]:
    """The frames, with metadata that presents them to the processor as a whole video with every frame chosen."""
    count = len(clip.frames)
    metadata = {
        "fps": 1 / clip.seconds_apart,
        "duration": count * clip.seconds_apart,
        "total_num_frames": count,
        "frames_indices": list(range(count)),
    }
    return np.stack([np.asarray(frame) for frame in clip.frames]), metadata


def _check_pixel_limits(min_pixels: int | None, max_pixels: int | None) -> None:
    for flag, value in (("--min_pixels", min_pixels), ("--max_pixels", max_pixels)):
        if value is not None and value < 1:
            raise UsageError(f"{flag} must be at least 1, not {value}.")
    if min_pixels is not None and max_pixels is not None and min_pixels > max_pixels:
        raise UsageError(f"--min_pixels {min_pixels} is more than --max_pixels {max_pixels}.")
