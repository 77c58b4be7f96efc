"""How long a job's prompts are: as given, as measured on its data, or as its limits allow."""

import argparse
import logging
import math
from dataclasses import dataclass, replace
from typing import Any

from open_r1.data.example import BadRow
from open_r1.data.images import image_size
from open_r1.data.options import DataOptions
from open_r1.data.replies import REPLIES_OF, replies_of
from open_r1.data.splits import Split, SplitError
from open_r1.data.videos import VideoSettings
from open_r1.dataset.checking import with_earlier_turns
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.loading import load_processor
from open_r1.modeling.shapes import TowerShape
from open_r1.modeling.sizing import MOST_TOKENS_IN_A_FRAME
from open_r1.tools.interaction import interaction_for
from open_r1.tools.options import TurnOptions, has_environment
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import build

logger = logging.getLogger(__name__)

_MAX_ROWS = 2000
_TEXT_TOKENS = 64
_USUAL_IMAGE_TOKENS = 512


@dataclass(frozen=True)
class Lengths:
    prompt: int
    image: int  # among the prompt's tokens
    origin: str
    reply: int | None = None
    tool_images: int = 0  # the most image tokens that a completion's observations can have


def lengths_of(flags: argparse.Namespace, config: Any, tower: TowerShape | None, trainer: str) -> Lengths:
    lengths, turns = _of_prompts(flags, config, tower, trainer), TurnOptions.of(flags)
    if tower is None or not (turns.tools or turns.environment) or REPLIES_OF[trainer]:
        return lengths
    # One image before each turn, but for the first with tools, as large as --max_pixels allows.
    images = min(turns.turns - (not has_environment(turns)), turns.images, turns.keep_images or turns.images)
    each = (flags.max_pixels or 0) // (tower.patch_side**2 * tower.patches_in_a_token) or lengths.image
    return replace(lengths, tool_images=images * (each or _USUAL_IMAGE_TOKENS))


def _of_prompts(flags: argparse.Namespace, config: Any, tower: TowerShape | None, trainer: str) -> Lengths:
    video = VideoSettings.of(flags)
    if flags.prompt_tokens:
        return _guessed(flags.prompt_tokens, tower, "--prompt_tokens")
    if (flags.dataset_name or flags.data_file_paths) and (measured := _measured(flags, config, video, trainer)):
        return measured
    cell = tower.patch_side**2 * tower.patches_in_a_token if tower else 0
    if cell and video != VideoSettings():
        area = min(flags.max_pixels or math.inf, video.max_frame_pixels or MOST_TOKENS_IN_A_FRAME * cell)
        tokens, origin = video.max_frames // 2 * int(area // cell), "one video at --max_frames"
    else:
        tokens, origin = cell and (flags.max_pixels or 0) // cell, "one image at --max_pixels"
    if tokens and tokens + _TEXT_TOKENS < (flags.max_prompt_length or math.inf):
        return _guessed(tokens + _TEXT_TOKENS, tower, origin)
    if flags.max_prompt_length:
        return _guessed(flags.max_prompt_length, tower, "--max_prompt_length")
    return _guessed(_USUAL_IMAGE_TOKENS + _TEXT_TOKENS, tower, "assumed: give --dataset_name or --prompt_tokens")


def _guessed(tokens: int, tower: TowerShape | None, origin: str) -> Lengths:
    return Lengths(tokens, max(tokens - _TEXT_TOKENS, 0) if tower else 0, origin)


def _measured(flags: argparse.Namespace, config: Any, video: VideoSettings, trainer: str) -> Lengths | None:
    """Measure the data's longest prompt. None if the data or the model's files are not here, as is common."""
    data, split = build(DataOptions, flags), Split(flags.dataset_train_split)
    try:
        processor = load_processor(flags.model_name_or_path, config, trust_remote_code=flags.trust_remote_code)
        examples = data.examples(
            split, needs_solution=False, replies=replies_of(trainer, flags), needs_question=not has_environment(flags)
        )
    except SplitError:  # the data is here, and training would refuse it
        raise
    except UsageError as error:
        logger.warning(f"The prompts cannot be measured, so their length is assumed. {error}")
        return None
    encoder = PromptEncoder(processor, config, flags.min_pixels, flags.max_pixels, video=video)
    interaction_for(flags, encoder, config)  # so that the prompts describe the tools
    rows, found, problems = examples.rows[:: math.ceil(len(examples) / _MAX_ROWS)], [], []
    for row in rows:
        try:
            example = examples[row]
            with example.place.named_in_errors():
                sizes, videos = list(map(image_size, example.images)), list(map(encoder.video.shape, example.videos))
                encoder.check(example.prompt, sizes, videos)
                whole = with_earlier_turns(example, encoder)  # a trace counts as a prompt and its last reply
                example, sizes = whole, sizes + list(map(image_size, whole.images[len(sizes) :]))
        except BadRow as bad:
            problems.append(bad.problem)
            continue
        if (tokens := encoder.length(example.prompt, sizes, videos)) <= (flags.max_prompt_length or math.inf):
            visual = tokens - encoder.text_length(example.prompt)
            reply = max((len(encoder.encode_reply(example.prompt, text)) for text in example.replies), default=0)
            found.append((tokens, visual, reply))
    if not found:
        raise UsageError(f"No row is usable: {problems[0] if problems else 'all are over --max_prompt_length'}.")
    if problems:
        logger.warning(f"{len(problems)} of the {len(rows)} rows that were read are bad. open-r1 check lists them.")
    origin = f"the longest of {len(found):,} rows"
    if len(found) < len(examples):
        origin += f", out of {len(examples):,}"
    return Lengths(*max(found)[:2], origin, max(reply for *_, reply in found) or None)
