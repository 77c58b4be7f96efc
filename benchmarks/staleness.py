"""A step's time under `--max_staleness`, beside the plain step: `python -m benchmarks.staleness`."""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import varied_reward
from benchmarks.processes import describe_machine, in_own_process
from benchmarks.tables import markdown
from benchmarks.workloads import DEVICE, MAIN, Workload, save_model
from open_r1.trainer import GRPOConfig, GRPOTrainer

_UNEVEN = replace(MAIN["host"], prompts=2, completion_tokens=512, mean_length=100)
# Here `completion_tokens` is each turn's.
WORKLOADS = {
    "host": _UNEVEN,
    "environment": _UNEVEN,
    "game": replace(MAIN["host"], prompts=2, completion_tokens=16, turns=4),
    "clevr": replace(MAIN["clevr"], prompts=2, completion_tokens=256, mean_length=32),
}
_WITH_ENVIRONMENT = ("environment", "game")


class Slow:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def step(self, text: str) -> str:
        time.sleep(self._seconds)
        return "Go on."


def measure(model: str, workload: Workload, bound: int, steps: int, episode_seconds: float | None) -> dict[str, float]:
    """Time a whole run, with its first steps and its last, after another that warms up. Returns means over steps."""
    if workload.threads:
        torch.set_num_threads(workload.threads)
    settings: dict[str, Any] = {
        "per_device_train_batch_size": workload.prompts,
        "num_generations": workload.group_size,
        "max_completion_length": workload.completion_tokens,
        "decoding": workload.decoding,
        "max_staleness": bound,
        "use_cpu": DEVICE.type == "cpu",
        **dict.fromkeys(("bf16", "gradient_checkpointing", "offload_ref_model"), False),
        **{"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True},
    }
    if environment := (None if episode_seconds is None else Slow):
        settings |= {"max_turns": workload.turns, "max_turn_length": workload.completion_tokens}
        settings |= {"environment_kwargs": {"seconds": (episode_seconds or 0.0) / workload.turns}}
        settings |= {"max_completion_length": 512, "tool_concurrency": 128}
    for count in (1, steps):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            rows = workload.dataset(count + 1, Path(folder)).skip(workload.prompts)
            args = GRPOConfig(folder, max_steps=count, **settings)
            trainer = GRPOTrainer(model, [varied_reward], args, rows, environment=environment)
            trainer.train()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    names = ("seconds/step", "seconds/sampling", "seconds/environment", "seconds/update", "staleness/mean")
    return {name: statistics.fmean(log.get(name, 0.0) for log in logs) for name in names}


def table_rows(name: str, bounds: Sequence[int], steps: int, rounds: int) -> list[list[str]]:
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as model:
        save_model(Path(model), workload)
        seconds = None
        if name in _WITH_ENVIRONMENT:  # an episode takes as long as an update
            seconds = in_own_process(measure, model, workload, 0, min(steps, 5), 0.0)["seconds/update"]
        taken = [
            {bound: in_own_process(measure, model, workload, bound, steps, seconds) for bound in (0, *bounds)}
            for _ in range(rounds)
        ]
    rows = []
    for bound in taken[0]:
        *times, age = (statistics.median(one[bound][key] for one in taken) for key in taken[0][bound])
        ratios = [one[0]["seconds/step"] / one[bound]["seconds/step"] for one in taken]
        faster = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})" if bound else ""
        rows.append([name, str(bound), *(f"{one:.2f} s" for one in times), f"{age:.1f}", faster])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--bounds", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=2)
    flags = parser.parse_args()
    rows = [row for name in flags.workloads for row in table_rows(name, flags.bounds, flags.steps, flags.rounds)]
    header = ["workload", "bound", "step", "sampling", "environment", "update", "mean age", "faster"]
    print(describe_machine(), markdown([header, *rows]), sep="\n\n")


if __name__ == "__main__":
    main()
