"""The flags of `open-r1 eval`, most of which `open-r1 generate` has too."""

import importlib.util
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import torch

from open_r1.data.options import KNOWN_TEMPLATES, PromptFlags, SourceFlags
from open_r1.data.videos import VideoFlags
from open_r1.dataset.rehearsal import RehearsalFlags
from open_r1.rewards.calling import TimeoutFlags
from open_r1.rewards.judge import JudgeFlags
from open_r1.rewards.lookup import CORRECT_THRESHOLD, KNOWN_REWARDS
from open_r1.runs.saved_model import AdapterFlags
from open_r1.sampling.decoding import Decoding, DecodingFlags
from open_r1.sampling.vllm.requests import require_vllm
from open_r1.sharing.config import SharingFlags
from open_r1.tools.options import TurnFlags, default_to_levels
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import REQUIRED, build, flag
from open_r1.utils.parser import Parser

CPU_BATCH_SIZE = 8
_LEAST = {"batch_size": 1, "max_completion_length": 1, "num_generations": 0, "top_k": 0}
_OF_TASKS = (
    "dataset_split",
    "num_generations",
    "reward_funcs",
    "correct_threshold",
    "leave_out_bad_rows",
    "allow_unpaid_answers",
    "reward_timeout",
    "judge_prompt",
    "judge_after_rules",
)
_AS_TRAINED = (
    "Unless they are given, the limits of images and videos, the tags and the tools are as the checkpoint was\n"
    "trained. `none` leaves its tools or environment out."
)


@dataclass(kw_only=True)
class AnsweringFlags(SourceFlags, PromptFlags, TurnFlags, AdapterFlags, SharingFlags, DecodingFlags):
    """Which rows a checkpoint answers, and how."""

    output_dir: str | None = flag(None, "Where answers.jsonl goes. Without it, the answers are printed as JSON lines.")
    dataset_split: str | None = flag(
        None, "Default: the held-out split; train only by name.", aliases=["--dataset_test_split"]
    )
    question_template: list[str] | None = flag(
        None, f"{KNOWN_TEMPLATES} eval compares several. Default: the checkpoint's, or think."
    )
    system_prompt: str | None = flag(None, 'Default: the checkpoint\'s; "" for none.')
    chat_template_kwargs: dict[str, Any] | None = flag(
        None, "A JSON object, such as enable_thinking. Default: the checkpoint's.", convert=json.loads
    )
    max_completion_length: int | None = flag(None, "Default: the checkpoint's, or 512.")
    num_generations: int = flag(
        0,
        "Samples of each row, beside its greedy answer. eval gives their pass@k and majority vote.",
        aliases=["--num_samples"],
    )
    temperature: float = flag(1.0, "For the samples.")
    top_p: float = flag(1.0, "For the samples.")
    top_k: int = flag(0, "For the samples.")
    seed: int = flag(0, "For the samples.")
    batch_size: int | None = flag(
        None, "Rows at once on each device. Default: what fits a GPU, 8 on a CPU, 256 with vLLM."
    )
    dtype: str = flag(
        None,  # until `resolve_dtype` has seen the devices
        "What the model computes in. Default: bfloat16 on a GPU from Ampere on, and float32 elsewhere.",
        choices=["float32", "bfloat16", "float16", "auto"],
    )
    attn_implementation: str | None = flag(None, "As in transformers, such as sdpa.")
    use_vllm: bool = flag(False, "Sample with vLLM.")
    vllm_gpu_memory_utilization: float = flag(0.8, "vLLM's share of each GPU.")
    vllm_engine_kwargs: dict[str, Any] | None = flag(
        None, "Other arguments of vllm.LLM, as a JSON object.", convert=json.loads
    )

    @classmethod
    def parse(cls, argv: Sequence[str], command: str, main_flags: str) -> Self:
        parser = Parser([cls], f"open-r1 {command}", f"{cls.__doc__}\n{_AS_TRAINED}", main_flags)
        parser.set_defaults(**{option.name: None for option in fields(VideoFlags)})  # to tell which were given
        flags = parser.parse_flags(argv)
        if getattr(flags, "question", None) is None and not getattr(flags, "benchmarks", None):
            default_to_levels(flags)
        return build(cls, flags)

    @property
    def templates(self) -> list[str | None]:
        """Those that were asked for. None stands for the checkpoint's."""
        return [*dict.fromkeys(self.question_template or ())] or [None]

    def refuse_with_benchmarks(self, what: str) -> None:
        """Refuse the flags whose part a benchmark's task plays."""
        of_tasks = {option.name for option in fields(SourceFlags)}.union(_OF_TASKS)
        for option in fields(self):
            if option.name in of_tasks and getattr(self, option.name) != option.default:
                raise UsageError(
                    f"--{option.name} does not go with {what}: the task reads, samples and scores its rows."
                )

    def __post_init__(self) -> None:
        decoding = Decoding.of(self)  # which refuses what it does not know
        if not isinstance(self.chat_template_kwargs, dict | None):
            raise UsageError("--chat_template_kwargs must be a JSON object, such as '{\"enable_thinking\": true}'.")
        # For a GPU, it depends on the model and the prompts.
        if self.batch_size is None and (self.use_vllm or not torch.cuda.is_available()):
            self.batch_size = 256 if self.use_vllm else CPU_BATCH_SIZE
        if self.sharing_verified and (self.use_vllm or not self.share_prompt):
            raise UsageError("--sharing_verified has no effect with --use_vllm or --share_prompt false.")
        if self.use_vllm:
            if self.attn_implementation or not self.share_prompt:
                raise UsageError("--attn_implementation and --share_prompt have no effect with --use_vllm.")
            decoding.refuse_for_vllm()
            require_vllm()
        elif self.vllm_engine_kwargs:
            raise UsageError("--vllm_engine_kwargs has no effect without --use_vllm.")

        for name, least in _LEAST.items():
            if getattr(self, name) is not None and getattr(self, name) < least:
                raise UsageError(f"--{name} must be at least {least}, not {getattr(self, name)}.")
        if not (self.temperature > 0 and 0 < self.top_p <= 1):
            raise UsageError(
                "--temperature must be above 0, and --top_p above 0 and at most 1. The first answer is greedy."
            )
        for name in ("temperature", "top_p", "top_k"):
            if getattr(self, name) != getattr(AnsweringFlags, name) and not self.num_generations:
                raise UsageError(
                    f"--{name} applies to samples, and the first answer is greedy. Add --num_generations 8, say."
                )


@dataclass(kw_only=True)
class EvalFlags(AnsweringFlags, JudgeFlags, TimeoutFlags, RehearsalFlags):
    """Score checkpoints on a dataset, with training's own prompts and grader, or on benchmarks of lmms-eval."""

    model_name_or_path: list[str] = flag(REQUIRED, "Models or LoRA adapters. Several are compared.")
    all_checkpoints: bool = flag(False, "Score every checkpoint of a run's folder, into one curve.")
    output_dir: str = flag(REQUIRED, "Where results.json and predictions.jsonl go.")
    reward_funcs: list[str] | None = flag(
        None, f"{KNOWN_REWARDS} The first decides what is correct. Default: the run's own metric, or accuracy."
    )
    correct_threshold: float = flag(CORRECT_THRESHOLD, "What the first reward must pay for a correct answer.")
    leave_out_bad_rows: bool = flag(False, "Take bad and over-long rows out of the total. Otherwise they are wrong.")
    benchmarks: list[str] | None = flag(
        None, "Tasks of lmms-eval, in place of --dataset_name. NAME:METRIC chooses another metric than the first."
    )
    include_path: list[Path] | None = flag(None, "Folders with more of lmms-eval's task files. Their code is run.")
    benchmark_data: Path | None = flag(None, "A folder with copies of the benchmarks' Hub datasets, as OWNER/NAME.")
    limit: int | None = flag(None, "Score only this many of each benchmark's first rows, to try a command.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.benchmarks:
            for name in ("include_path", "benchmark_data", "limit"):
                if getattr(self, name) is not None:
                    raise UsageError(f"--{name} goes with --benchmarks.")
            return
        self.refuse_with_benchmarks("--benchmarks")
        if self.limit is not None and self.limit < 1:
            raise UsageError(f"--limit must be at least 1, not {self.limit}.")
        if importlib.util.find_spec("lmms_eval") is None:
            raise UsageError("--benchmarks needs lmms-eval: pip install -e '.[benchmarks]'")
