"""The flags of `open-r1 eval`, most of which `open-r1 generate` has too."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

import torch
from transformers.hf_argparser import string_to_bool

from open_r1.data.chats import PRESETS
from open_r1.data.options import DataOptions
from open_r1.data.videos import add_video_flags
from open_r1.dataset.checking import ALLOW_UNPAID_HELP, MAX_BAD_ROWS, MAX_BAD_ROWS_HELP
from open_r1.evaluation.batching import CPU_BATCH_SIZE
from open_r1.rewards.calling import TIMEOUT_HELP
from open_r1.rewards.judge import add_judge_flags
from open_r1.rewards.lookup import CORRECT_THRESHOLD, REWARD_FUNCS_HELP
from open_r1.runs.saved_model import QUANTIZE_BASE_HELP
from open_r1.sampling.decoding import DECODING_HELP, DECODINGS
from open_r1.sampling.vllm.requests import require_vllm
from open_r1.tools.options import add_turn_flags
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import Parser

TEMPLATE_HELP = f"{', '.join(PRESETS)}, text that contains {{question}}, or a .txt file"
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0}
_MAIN_FLAGS = (
    "model_name_or_path dataset_name output_dir all_checkpoints dataset_split question_template "
    "max_completion_length max_pixels reward_funcs num_generations batch_size dtype use_vllm"
)
_SWITCH: dict[str, Any] = {"type": string_to_bool, "nargs": "?", "const": True}
_LEAST = {"batch_size": 1, "max_completion_length": 1, "num_generations": 0, "top_k": 0}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(
        _MAIN_FLAGS, prog="open-r1 eval", description="Score checkpoints with training's own prompts and grader."
    )
    add = parser.add_argument
    add("--model_name_or_path", nargs="+", required=True, help="models or LoRA adapters; several are compared")
    add("--all_checkpoints", **_SWITCH, default=False, help="score every checkpoint of a run's folder, into one curve")
    add("--output_dir", required=True, help="where results.json and predictions.jsonl go")
    about = f"{TEMPLATE_HELP}; several are compared. Default: the checkpoint's, or think"
    add("--question_template", nargs="+", help=about)
    add(
        "--reward_funcs",
        nargs="+",
        help=f"the first decides what is correct; default: the run's own metric, or accuracy. {REWARD_FUNCS_HELP}",
    )
    add("--reward_timeout", type=float, help=TIMEOUT_HELP)
    add("--allow_unpaid_answers", **_SWITCH, default=False, help=ALLOW_UNPAID_HELP)
    add("--leave_out_bad_rows", **_SWITCH, default=False, help="bad and over-long rows count as wrong without it")
    add_judge_flags(parser)
    add(
        "--correct_threshold",
        type=float,
        default=CORRECT_THRESHOLD,
        help="what the first reward must pay for a correct answer",
    )
    return parse_with_answering_flags(parser, argv)


def parse_with_answering_flags(parser: Parser, argv: Sequence[str]) -> argparse.Namespace:
    """Add the flags that `eval` and `generate` share, parse, and refuse what cannot work."""
    add = parser.add_argument
    add("--base_model_name_or_path", help="for an adapter whose base model has moved")
    add("--quantize_base", **_SWITCH, default=True, help=QUANTIZE_BASE_HELP)
    parser.add_fields(DataOptions, without=("question_template", "system_prompt"))
    add("--dataset_split", "--dataset_test_split", help="default: the held-out split; train only by name")
    add("--system_prompt", help='default: the checkpoint\'s; "" for none')
    add(
        "--chat_template_kwargs",
        type=json.loads,
        help="a JSON object, such as enable_thinking; default: the checkpoint's",
    )
    add("--think_tag", help="think or thinking: the tag that the presets ask for; default: the checkpoint's")
    add("--box_order", help="xy or yx: how the model writes boxes and points; default: the checkpoint's")
    add("--max_pixels", type=int, help="default: the checkpoint's")
    add("--min_pixels", type=int, help="default: the checkpoint's")
    add_video_flags(parser, "Unless given, as the checkpoint was trained.")
    add("--max_completion_length", type=int, help="default: the checkpoint's, or 512")
    add_turn_flags(parser, "Unless given, as the checkpoint was trained. `none` leaves its tools or environment out.")
    add("--max_prompt_length", type=int, help="rows with more prompt tokens are reported, and not asked")
    add("--max_bad_rows", type=float, default=MAX_BAD_ROWS, help=MAX_BAD_ROWS_HELP)
    add(
        "--num_generations",
        "--num_samples",
        type=int,
        default=0,
        help="samples of each row, beside its greedy answer; eval gives their pass@k and majority vote",
    )
    for name, default in _SAMPLING_DEFAULTS.items():
        add(f"--{name}", type=type(default), default=default, help="for those samples")
    add("--seed", type=int, default=0, help="for those samples")
    add(
        "--batch_size",
        type=int,
        help="rows at once on each device; default: what fits a GPU, 8 on a CPU, 256 with vLLM",
    )
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16", "auto"],
        help="what the model computes in; default: bfloat16 on a GPU from Ampere on, and float32 elsewhere",
    )
    add("--attn_implementation")
    add("--decoding", choices=DECODINGS, default="auto", help=DECODING_HELP)
    add("--share_prompt", **_SWITCH, default=True, help="false uses `generate`")
    add("--sharing_verified", **_SWITCH, default=False, help="see verify-sharing")
    add("--use_vllm", **_SWITCH, default=False, help="sample with vLLM")
    add("--vllm_gpu_memory_utilization", type=float, default=0.8)
    add("--vllm_engine_kwargs", type=json.loads, help="other arguments of vllm.LLM, as a JSON object")
    flags = parser.parse_flags(argv)
    if not isinstance(flags.chat_template_kwargs, dict | None):
        raise UsageError("--chat_template_kwargs must be a JSON object, such as '{\"enable_thinking\": true}'.")
    # For a GPU, it depends on the model and the prompts.
    if flags.batch_size is None and (flags.use_vllm or not torch.cuda.is_available()):
        flags.batch_size = 256 if flags.use_vllm else CPU_BATCH_SIZE
    if flags.sharing_verified and (flags.use_vllm or not flags.share_prompt):
        raise UsageError("--sharing_verified has no effect with --use_vllm or --share_prompt false.")
    if flags.use_vllm:
        if flags.attn_implementation or not flags.share_prompt or flags.decoding != "auto":
            raise UsageError("--decoding, --attn_implementation and --share_prompt have no effect with --use_vllm.")
        require_vllm()
    elif flags.vllm_engine_kwargs:
        raise UsageError("--vllm_engine_kwargs has no effect without --use_vllm.")

    for name, least in _LEAST.items():
        if getattr(flags, name) is not None and getattr(flags, name) < least:
            raise UsageError(f"--{name} must be at least {least}, not {getattr(flags, name)}.")
    if not (flags.temperature > 0 and 0 < flags.top_p <= 1):
        raise UsageError(
            "--temperature must be above 0, and --top_p above 0 and at most 1. The first answer is greedy."
        )
    for name, default in _SAMPLING_DEFAULTS.items():
        if getattr(flags, name) != default and not flags.num_generations:
            raise UsageError(
                f"--{name} applies to samples, and the first answer is greedy. Add --num_generations 8, say."
            )
    return flags
