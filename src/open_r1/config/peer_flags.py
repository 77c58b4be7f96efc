"""Flags that only R1-V's and VLM-R1's scripts have, in terms of ours."""

import argparse
import logging
from dataclasses import dataclass, fields
from typing import Any

from open_r1.rewards.lookup import DEFAULT_REWARDS
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import flag

logger = logging.getLogger(__name__)

_ACCEPTED = "Accepted from older scripts: "


def _needless(reason: str) -> Any:
    return flag(None, f"{_ACCEPTED}{reason}.", nargs="?", const="true")


@dataclass
class NeedlessFlags:
    preprocessing_num_workers: str | None = _needless("rows are encoded as they are needed")
    arrow_cache_dir: str | None = _needless("rows are read in place")
    save_safetensors: str | None = _needless("weights are always saved so")


@dataclass
class GroundingFlags:
    task_type: str | None = flag(None, "VLM-R1's grounding task: --question_template box.", choices=["rec"])
    is_reward_customized_from_vlm_module: bool | None = flag(
        None, "With --task_type rec, as in VLM-R1: `accuracy` means `iou`."
    )


def translate_peer_flags(flags: argparse.Namespace) -> None:
    for option in fields(NeedlessFlags):
        if getattr(flags, option.name) is not None:
            logger.warning(f"--{option.name} has no effect: {option.metadata['help'].removeprefix(_ACCEPTED)}")
    if getattr(flags, "packing", False):
        logger.warning("--packing has no effect: rows are always packed, and a batch size still counts rows.")
        flags.packing = False
    task_type, has_box_reward = (getattr(flags, option.name, None) for option in fields(GroundingFlags))
    if has_box_reward and not task_type:
        raise UsageError("--is_reward_customized_from_vlm_module needs --task_type rec.")
    if task_type:
        flags.question_template = flags.question_template or "box"
        if str(flags.resume_from_checkpoint).lower() == "true":  # its scripts say so from the first run on
            flags.resume_from_checkpoint = "auto"
    if has_box_reward:
        flags.reward_funcs = ["iou" if name == "accuracy" else name for name in flags.reward_funcs or DEFAULT_REWARDS]
        logger.info(f"Reading VLM-R1's flags as --reward_funcs {' '.join(flags.reward_funcs)}.")


def count_prompts(flags: argparse.Namespace) -> None:
    """Turn VLM-R1's batch size, which counts completions, into prompts."""
    completions, size = flags.per_device_train_batch_size, flags.num_generations
    if size < 1 or completions % size:
        raise UsageError(
            f"--per_device_train_batch_size {completions} counts completions here, as in VLM-R1, and must be a "
            f"multiple of --num_generations {size}. With grpo.py, it counts prompts."
        )
    flags.per_device_train_batch_size = completions // size
