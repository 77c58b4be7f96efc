"""Whole optimizer steps of one trainer on one workload. Each measurement needs a process of its own."""

import contextlib
import functools
import itertools
import resource
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import psutil
import torch
import trl
from datasets import Dataset
from transformers import AutoProcessor, Trainer, TrainerCallback

from benchmarks.tools import CALLS, Screens, calling_in_every_turn, crop
from benchmarks.workloads import DEVICE, TEACHER, Workload, weights_dtype
from open_r1.modeling.adapters import DEFAULT_LORA_TARGETS
from open_r1.runs.meter import peak_bytes
from open_r1.trainer import DistillConfig, DistillTrainer, DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer
from open_r1.utils.errors import is_out_of_memory
from open_r1.utils.patching import replaced
from tests.support.processors import qwen_token_ids

_VLLM_CONTEXT = 8192


@dataclass(frozen=True)
class Measurement:
    step_seconds: list[float]
    peak_bytes: int
    fixed_bytes: int  # libraries, weights, the reference, gradients and the optimizer's state
    prompt_tokens: int
    completion_tokens: float
    # From our own metrics, so not for TRL
    phase_seconds: dict[str, float] | None = None
    prompt_computations: float | None = None  # of each prompt in a step
    share_of_matmul_rate: float | None = None


class Clock(TrainerCallback):
    """From the end of one step to the end of the next, so that loading the row is counted too."""

    def __init__(self, most_seconds: float) -> None:
        self.step_ends: list[float] = []
        self._most_seconds = most_seconds

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.step_ends.append(_now())
        control.should_training_stop |= self.step_ends[-1] - self.step_ends[0] > self._most_seconds


def varied_reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
    """Differs within every group, so that no step is without a gradient."""
    return [sum(ids) % 101 / 101 for ids in completion_ids]


def measure_within_memory(*arguments: Any) -> Measurement | None:
    """None if the machine's memory is not enough. Without a limit, the kernel might kill any process."""
    if DEVICE.type == "cpu":
        resource.setrlimit(resource.RLIMIT_DATA, (int(psutil.virtual_memory().available * 0.95),) * 2)
    try:
        return measure(*arguments)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return None


def measure(side: str, model: str, workload: Workload, steps: int, most_seconds: float) -> Measurement:
    """Up to `steps` steps, after one to warm up. It stops early once they have taken `most_seconds`."""
    clock = Clock(most_seconds)
    if workload.threads:
        torch.set_num_threads(workload.threads)
    with tempfile.TemporaryDirectory() as output_dir, contextlib.redirect_stdout(sys.stderr):
        trainer = _trainer(side, model, workload, steps, output_dir)
        trainer.add_callback(clock)
        fixed = fixed_bytes(trainer)
        with calling_in_every_turn(trainer._tokenizer) if workload.calls_tools else contextlib.nullcontext():
            trainer.train()
    peak = peak_bytes(DEVICE)

    warm_up, *logs = (log for log in trainer.state.log_history if "loss" in log)
    is_fixed = not (workload.is_dpo or workload.mean_length)  # DPO's lengths are the data's, and are counted below
    is_short = is_fixed and any(log["completions/min_length"] < workload.completion_tokens for log in logs)
    is_short |= workload.turns > 1 and any(
        (log["tools/call_frequency"], log["tools/failure_frequency"]) != (workload.turns - 1, 0) for log in logs
    )
    if is_short or not all(log["grad_norm"] > 0 for log in logs):
        raise RuntimeError(f"{side} did not do the whole workload: {logs}")

    def mean(name: str) -> float:
        return statistics.mean(log[name] for log in logs)

    seconds = [end - start for start, end in itertools.pairwise(clock.step_ends)]
    tokens = (logs[-1]["num_tokens"] - warm_up["num_tokens"]) / len(logs) / workload.group_size / workload.prompts
    length = workload.completion_tokens if workload.is_dpo else mean("completions/mean_length")
    if workload.is_dpo and tokens - length != (expected := workload.prompt_tokens(model)):
        raise RuntimeError(f"{side} read {tokens} tokens for each reply, and not {expected} + {length}.")
    if side.startswith("trl"):
        return Measurement(seconds, peak, fixed, round(tokens - length), length)
    if side == "ours" and not workload.is_dpo and trainer._sampler.sampler.decoding.mode != workload.decoding:
        raise RuntimeError("Recorded decoding failed, so this is not the path that was to be measured.")
    phases = {name: mean(f"seconds/{name}") for name in ("reference", "update")}
    phases["reference"] += mean("seconds/teacher") if workload.is_distillation else 0
    phases["sampling"] = 0 if workload.is_dpo else mean("seconds/sampling")
    passes = 2 if workload.is_dpo else 3  # the reference, training and, in GRPO, sampling
    computations = (1 - mean("prompt_work_saved")) * passes * workload.group_size
    share = mean("mfu") * 1e12 / matmul_rate(trainer.model.dtype)
    return Measurement(seconds, peak, fixed, round(tokens - length), length, phases, computations, share)


def matmul_rate(dtype: torch.dtype) -> float:
    """FLOP/s in large square products."""
    size = 2048 if DEVICE.type == "cpu" else 8192
    matrix, ends = torch.randn(size, size, dtype=dtype, device=DEVICE), []
    for _ in range(10):
        torch.mm(matrix, matrix)
        ends.append(_now())
    return 2 * size**3 / statistics.median(end - start for start, end in itertools.pairwise(ends))


def _trainer(side: str, model: str, workload: Workload, steps: int, output_dir: str) -> Trainer:
    settings = {
        "output_dir": output_dir,
        "use_cpu": DEVICE.type == "cpu",
        "bf16": False,
        "model_init_kwargs": {"dtype": weights_dtype(workload)},
        "gradient_checkpointing": workload.checkpointing,
        "gradient_accumulation_steps": workload.prompts,
        "per_device_train_batch_size": 1,
        "max_steps": steps + 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    # The reference stays on the device, as TRL's does.
    ours = {"share_prompt": side == "ours", "peak_tflops": 1, "offload_ref_model": False, "shuffle_dataset": False}
    ours["logit_computation_mini_batch_size"] = workload.logit_mini_batch
    ours |= {"max_frames": max(workload.frames, 2)}
    rows = workload.dataset(steps + 1, Path(output_dir))
    if workload.is_dpo and side == "trl":
        args = trl.DPOConfig(**settings, max_length=None, train_sampling_strategy="sequential")
        return trl.DPOTrainer(model, args=args, train_dataset=rows)
    if workload.is_dpo:
        return DPOTrainer(model, DPOConfig(**settings, **ours), rows)
    settings |= {
        "num_generations": workload.group_size,
        "max_completion_length": workload.completion_tokens,
        "generation_kwargs": None if workload.mean_length else {"min_new_tokens": workload.completion_tokens},
    }
    if workload.is_distillation:
        return _distilling(side, model, workload, rows, settings, ours)
    settings |= {"beta": 0.04, "loss_type": "grpo", "use_bias_correction_kl": False}
    adapter = peft.LoraConfig(r=16, target_modules=DEFAULT_LORA_TARGETS) if workload.lora else None
    options: dict[str, Any] = {"peft_config": adapter}
    if workload.keep_images:
        length = workload.completion_tokens // workload.turns
        settings |= {"generation_kwargs": {"min_new_tokens": length}, "max_completion_length": 4096}
        ours |= {"max_turns": workload.turns, "max_turn_length": length, "keep_images": workload.keep_images}
        ours["environment_kwargs"], options["environment"] = {"size": workload.image_size}, Screens
    if workload.calls_tools:
        processor = AutoProcessor.from_pretrained(model, padding_side="left")
        length, calls = workload.completion_tokens // workload.turns, processor.tokenizer.convert_tokens_to_ids(CALLS)
        each_turn = {"min_new_tokens": length, "suppress_tokens": calls}
        if side == "trl":  # which would also sample image placeholders, and fail on them in the next turn
            placeholders = qwen_token_ids(processor.tokenizer).values()
            each_turn |= {
                "max_new_tokens": length,
                "suppress_tokens": [*calls, *placeholders],
            }
            options["processing_class"] = processor
        settings |= {"generation_kwargs": each_turn, "max_tool_calling_iterations": workload.turns - 1}
        settings["max_completion_length"], ours["max_turn_length"], options["tools"] = 256, length, [crop]
    if side == "trl-vllm":
        settings |= {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": _VLLM_CONTEXT}
        settings["generation_kwargs"] = None if workload.mean_length else {"min_tokens": workload.completion_tokens}
    if side.startswith("trl"):
        settings |= {"per_device_train_batch_size": workload.group_size, "shuffle_dataset": False}
        with _vllm_on_a_cpu() if side == "trl-vllm" and DEVICE.type == "cpu" else contextlib.nullcontext():
            return trl.GRPOTrainer(model, [varied_reward], trl.GRPOConfig(**settings), rows, **options)
    args = GRPOConfig(**settings, **ours, decoding=workload.decoding if side == "ours" else "auto")
    return GRPOTrainer(model, [varied_reward], args, rows, **options)


def _vllm_on_a_cpu() -> contextlib.AbstractContextManager[None]:
    """Give TRL's engine the arguments that a CPU needs, for which it has no flag."""
    from trl.generation import vllm_generation

    options = {"enforce_eager": True, "dtype": "float32", "kv_cache_memory_bytes": 1 << 30}
    return replaced(vllm_generation, LLM=functools.partial(vllm_generation.LLM, **options))


def _distilling(
    side: str, model: str, workload: Workload, rows: Dataset, settings: dict[str, Any], ours: dict[str, Any]
) -> Trainer:
    teacher = str(Path(model, TEACHER))
    settings["teacher_model_init_kwargs"] = dict(settings["model_init_kwargs"])
    if side != "trl":
        ours |= {"teacher_model_name_or_path": teacher, "offload_ref_model": True, "offload_teacher": False}
        return DistillTrainer(model, None, DistillConfig(**settings, **ours), rows)
    size = settings.pop("num_generations")  # it samples once from each row, so it gets each row so many times
    args = trl.DistillationConfig(**settings | {"per_device_train_batch_size": size}, shuffle_dataset=False)
    repeated = rows.select([row for row in range(len(rows)) for _ in range(size)])
    return trl.DistillationTrainer(model, teacher, args=args, train_dataset=repeated)


def fixed_bytes(trainer: Trainer) -> int:
    trained = sum(own.nbytes for own in trainer.model.parameters() if own.requires_grad)
    return held_bytes(trainer) + 3 * trained  # a gradient and two moments


def held_bytes(trainer: Trainer) -> int:
    frozen = (
        trainer.teacher.frozen.model if isinstance(trainer, DistillTrainer) else getattr(trainer, "ref_model", None)
    )
    models = [trainer.model, frozen, *getattr(trainer, "teacher_models", {}).values()]
    with torch.no_grad():
        for weight in (weight for model in filter(None, models) for weight in model.parameters()):
            weight.sum()  # a weight that is mapped from its file takes memory only once it is read
    return psutil.Process().memory_info().rss if DEVICE.type == "cpu" else torch.cuda.memory_allocated()


def _now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
