"""Flags that only R1-V's and VLM-R1's scripts have, in terms of ours."""

import argparse
import logging

from open_r1.rewards.lookup import DEFAULT_REWARDS
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import Parser, switch

logger = logging.getLogger(__name__)

_NEEDLESS = {
    "preprocessing_num_workers": "rows are encoded as they are needed",
    "arrow_cache_dir": "rows are read in place",
    "save_safetensors": "weights are always saved so",
}
_OF_VLM_R1 = ("task_type", "is_reward_customized_from_vlm_module")


def add_peer_flags(parser: Parser, samples: bool) -> None:
    for name, reason in _NEEDLESS.items():
        parser.add_argument(f"--{name}", nargs="?", const="true", help=f"Accepted from older scripts: {reason}.")
    if samples:
        parser.add_argument("--task_type", choices=["rec"], help="VLM-R1's grounding task: --question_template box.")
        parser.add_argument(
            "--is_reward_customized_from_vlm_module",
            type=switch,
            nargs="?",
            const=True,
            help="With --task_type rec, as in VLM-R1: `accuracy` means `iou`.",
        )


def translate_peer_flags(flags: argparse.Namespace) -> None:
    for name, reason in _NEEDLESS.items():
        if getattr(flags, name) is not None:
            logger.warning(f"--{name} has no effect: {reason}.")
    if getattr(flags, "packing", False):
        logger.warning("--packing has no effect: rows are always packed, and a batch size still counts rows.")
        flags.packing = False
    task_type, has_box_reward = (getattr(flags, name, None) for name in _OF_VLM_R1)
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
    """VLM-R1's batch size counts completions."""
    completions, size = flags.per_device_train_batch_size, flags.num_generations
    if size < 1 or completions % size:
        raise UsageError(
            f"--per_device_train_batch_size {completions} counts completions here, as in VLM-R1, and must be a "
            f"multiple of --num_generations {size}. With grpo.py, it counts prompts."
        )
    flags.per_device_train_batch_size = completions // size
