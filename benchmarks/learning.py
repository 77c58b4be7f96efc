"""Training time until the quickstart's model reaches a held-out accuracy: `python -m benchmarks.learning`."""

import argparse
import contextlib
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback

from benchmarks.processes import describe_machine, in_own_process
from open_r1.data import scenes
from open_r1.data.options import DataOptions
from open_r1.modeling.checkpoint import find_checkpoint
from open_r1.modeling.parameters import freeze_vision
from open_r1.modeling.rows import LoadedRow, load_row
from open_r1.rewards import accuracy_reward
from open_r1.rewards.lookup import find_rewards
from open_r1.rollout.sampler import Sampler
from open_r1.rollout.settings import SamplingSettings
from open_r1.sharing.features import FeatureCache
from open_r1.sharing.path import prepare_model, shared_path
from open_r1.trainer import GRPOConfig, Qwen2VLGRPOTrainer

SIDES = ("trl", "ours", "dynamic")
# As in run_scripts/quickstart.sh.
MAX_PIXELS = 65536
PROMPTS_IN_A_STEP = 4
REWARDS = ["accuracy", "length:4"]
SETTINGS = {
    "num_generations": 8,
    "max_completion_length": 5,
    "learning_rate": 5e-6,
    "beta": 0.0,
    "loss_type": "grpo",
    "bf16": False,
    "gradient_checkpointing": False,
    "save_strategy": "no",
    "disable_tqdm": True,
}


@dataclass(frozen=True)
class Task:
    model: str
    target: float
    most_steps: int
    test_rows: int


@dataclass(frozen=True)
class Check:
    step: int
    seconds: float  # of training, without the checks
    accuracy: float


class Judge(TrainerCallback):
    """Stops the clock and scores the weights in a model of its own, so that every side is judged alike."""

    def __init__(self, task: Task, rows: list[LoadedRow]) -> None:
        self.checks: list[Check] = []
        self._task = task
        self._rows = rows
        checkpoint = find_checkpoint(task.model)
        self._model = checkpoint.load(dtype="float32").to("cuda" if torch.cuda.is_available() else "cpu")
        self._encoder = checkpoint.encoder()
        path = shared_path(checkpoint.config)
        prepare_model(self._model, path)
        end_tokens = self._encoder.end_token_ids(self._model.generation_config)
        self._sampler = Sampler(SamplingSettings(16, end_tokens, do_sample=False), path)
        self._prompts = FeatureCache(path.family, 0).attach(
            self._model, [row.prompt for row in rows]
        )  # the tower is frozen

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._resumed_at = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        seconds = time.perf_counter() - self._resumed_at + (self.checks[-1].seconds if self.checks else 0)
        self._model.load_state_dict(model.state_dict())
        self.checks.append(Check(state.global_step, seconds, self._accuracy()))
        print(self.checks[-1], file=sys.stderr)
        control.should_training_stop |= self.checks[-1].accuracy >= self._task.target
        self._resumed_at = time.perf_counter()

    def _accuracy(self) -> float:
        groups = self._sampler.sample(self._model, self._prompts, count=1)
        answers = [self._encoder.tokenizer.decode(group.completions[0], skip_special_tokens=True) for group in groups]
        solutions = [row.example.solution for row in self._rows]
        return sum(accuracy_reward(completions=answers, solution=solutions)) / len(answers)


def learn(side: str, task: Task, seed: int) -> list[Check]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        sizes = [f"--train_rows={task.most_steps * PROMPTS_IN_A_STEP}", f"--test_rows={task.test_rows}"]
        scenes.main([f"--output_dir={folder}", *sizes, f"--seed={seed}"])
        checkpoint = find_checkpoint(task.model)
        encoder, data = checkpoint.encoder(max_pixels=MAX_PIXELS), DataOptions(folder, question_template="direct")
        train, test = ([load_row(row, encoder, []) for row in data.examples([s], True)] for s in ("train", "test"))
        dataset = Dataset.from_list(
            [{"prompt": row.example.prompt, "images": row.images, "solution": row.example.solution} for row in train]
        )
        model, judge = checkpoint.load(dtype="float32"), Judge(task, test)
        freeze_vision(model)
        settings = SETTINGS | {"output_dir": str(Path(folder, "run")), "max_steps": task.most_steps, "seed": seed}
        settings["use_cpu"] = not torch.cuda.is_available()
        rewards = find_rewards(REWARDS, settings["max_completion_length"])
        if side == "trl":
            completions = PROMPTS_IN_A_STEP * settings["num_generations"]
            kind, args = trl.GRPOTrainer, trl.GRPOConfig(per_device_train_batch_size=completions, **settings)
        else:
            settings["dynamic_sampling"] = side == "dynamic"
            kind, args = Qwen2VLGRPOTrainer, GRPOConfig(per_device_train_batch_size=PROMPTS_IN_A_STEP, **settings)
        kind(model, rewards, args, dataset, processing_class=encoder.processor, callbacks=[judge]).train()
    return judge.checks


def table_row(side: str, seed: int, checks: list[Check], target: float) -> str:
    last = checks[-1]
    seconds = f"{last.seconds:.0f} s" if last.accuracy >= target else f"not reached in {last.seconds:.0f} s"
    return f"| {side} | {seed} | {last.step} | {last.accuracy:.1%} | {seconds} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--target", type=float, default=0.6, help="the held-out accuracy to reach")
    flags = parser.parse_args()
    task = Task("HuggingFaceTB/SmolVLM-256M-Instruct", flags.target, 50, test_rows=120)
    print(f"{describe_machine()}\n\n| side | seed | steps | accuracy | training time |\n{'| --- ' * 5}|", flush=True)
    for seed in flags.seeds:
        for side in flags.sides:
            print(table_row(side, seed, in_own_process(learn, side, task, seed), task.target), flush=True)


if __name__ == "__main__":
    main()
