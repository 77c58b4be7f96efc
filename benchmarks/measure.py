"""Whole optimizer steps of one trainer on one workload. Each measurement needs a process of its own."""

import contextlib
import itertools
import resource
import sys
import tempfile
import time
from dataclasses import dataclass
from typing import Any

import torch
import trl
from transformers import TrainerCallback

from benchmarks.workloads import GROUP_SIZE, Workload
from open_r1.trainer import Qwen2VLGRPOTrainer

TRAINERS = {"trl": trl.GRPOTrainer, "ours": Qwen2VLGRPOTrainer}


@dataclass(frozen=True)
class Measurement:
    step_seconds: list[float]
    peak_bytes: int
    prompt_tokens: int


class Clock(TrainerCallback):
    """From the end of one step to the end of the next, so that loading the row is counted too."""

    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.step_ends.append(time.perf_counter())


def varied_reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
    """Differs within every group, so that no step is without a gradient."""
    return [sum(ids) % 101 / 101 for ids in completion_ids]


def measure(side: str, model: str, workload: Workload, steps: int) -> Measurement:
    """Both sides get the same `trl.GRPOConfig`. A first step warms up, and is not timed."""
    clock = Clock()
    with tempfile.TemporaryDirectory() as output_dir, contextlib.redirect_stdout(sys.stderr):
        args = trl.GRPOConfig(
            output_dir,
            use_cpu=not torch.cuda.is_available(),
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=GROUP_SIZE,
            num_generations=GROUP_SIZE,
            beta=0.04,
            loss_type="grpo",
            max_completion_length=workload.completion_tokens,
            generation_kwargs={"min_new_tokens": workload.completion_tokens},
            max_steps=steps + 1,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = TRAINERS[side](model, [varied_reward], args, workload.dataset(steps + 1), callbacks=[clock])
        trainer.train()

    logs = [log for log in trainer.state.log_history if "loss" in log]
    if any(log["completions/min_length"] != workload.completion_tokens or not log["grad_norm"] > 0 for log in logs):
        raise RuntimeError(f"{side} did not do the whole workload: {logs}")
    return Measurement(
        step_seconds=[end - start for start, end in itertools.pairwise(clock.step_ends)],
        peak_bytes=torch.cuda.max_memory_allocated() if torch.cuda.is_available() else _peak_resident_bytes(),
        prompt_tokens=int(logs[0]["num_tokens"]) // GROUP_SIZE - workload.completion_tokens,
    )


def _peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
