"""Training time until the quickstart's model reaches a held-out accuracy: `python -m benchmarks.learning`."""

import argparse
import contextlib
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback

from benchmarks.processes import describe_machine, in_own_process
from benchmarks.tables import markdown
from open_r1.cli import scenes
from open_r1.data.options import DataOptions
from open_r1.data.splits import Split
from open_r1.modeling.parameters import freeze_vision
from open_r1.modeling.rows import LoadedRow, load_row
from open_r1.rewards import accuracy_reward
from open_r1.rewards.lookup import find_rewards
from open_r1.runs.saved_model import find_checkpoint
from open_r1.sampling.sampler import Sampler
from open_r1.sampling.settings import SamplingSettings
from open_r1.sharing.config import sharing_config
from open_r1.sharing.features import FeatureCache
from open_r1.sharing.scoring import prepare_model
from open_r1.trainer import DistillConfig, DistillTrainer, GRPOConfig, GRPOTrainer

# As in run_scripts/quickstart.sh, but at a constant rate, since a run's length is not known in advance.
MAX_PIXELS = 65536
PROMPTS_IN_A_STEP = 4
REWARDS = ["accuracy", "length:4"]
SETTINGS = {
    "num_generations": 8,
    "max_completion_length": 5,
    "learning_rate": 5e-6,
    "lr_scheduler_type": "constant",
    "bf16": False,
    "gradient_checkpointing": False,
    "save_strategy": "no",
    "disable_tqdm": True,
}
GRPO_SIDES: dict[str, dict[str, Any]] = {
    "trl": {},
    "ours": {},
    "dynamic": {"dynamic_sampling": True},
    "curriculum": {"curriculum": True},
}
DISTILLATION_SIDES: dict[str, dict[str, Any]] = {
    "hint": {"teacher_hint": "The answer is {solution}.", "beta": 0.0, "num_generations": 2},
    "teacher": {"teacher_max_pixels": 4 * MAX_PIXELS, "beta": 0.0, "num_generations": 2},
}
SIDES = (*GRPO_SIDES, *DISTILLATION_SIDES)
CHECK_EVERY = 5  # steps, once the first target is reached; before that, every step
ROWS_AT_ONCE = 10  # in a check
ON_GPU = torch.cuda.is_available()


@dataclass(frozen=True)
class Task:
    model: str
    teacher: str
    targets: Sequence[float]  # held-out accuracies, rising
    train_rows: int = 60
    test_rows: int = 100
    epochs: int = 6
    max_seconds: float = math.inf  # a run ends at its first check after so much training


@dataclass(frozen=True)
class Moment:
    step: int
    seconds: float  # of training, without the checks


@dataclass(frozen=True)
class Outcome:
    reached: list[Moment]  # for each target that was
    end: Moment


def _now() -> float:
    """On a CPU, a run has one thread and counts its own time, so that other work on the machine changes little."""
    if not ON_GPU:
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


class Judge(TrainerCallback):
    """Stops the clock and scores the weights in a model of its own, so that every side is judged alike."""

    def __init__(self, task: Task, rows: list[LoadedRow]) -> None:
        self.reached: list[Moment] = []
        self.latest = Moment(0, 0.0)
        self._targets, self._max_seconds = task.targets, task.max_seconds
        self._solutions = [row.example.solution for row in rows]
        checkpoint = find_checkpoint(task.model)
        self._model = checkpoint.load(dtype="float32").to("cuda" if ON_GPU else "cpu")
        self._encoder = checkpoint.encoder()
        path = sharing_config(checkpoint.config)
        prepare_model(self._model, path)
        end_tokens = self._encoder.end_token_ids(self._model.generation_config)
        self._sampler = Sampler(SamplingSettings(16, end_tokens, do_sample=False), path)
        features = FeatureCache(path.family, 0)  # the tower is frozen
        self._prompts = features.attach(self._model, [row.prompt for row in rows])

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._resumed_at = _now()

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        self.latest = Moment(state.global_step, self.latest.seconds + _now() - self._resumed_at)
        if not self.reached or state.global_step % CHECK_EVERY == 0:
            self._model.load_state_dict(model.state_dict())
            right, tried = self._score(self._targets[len(self.reached)])
            print(f"{self.latest}: {right} of {tried} right", file=sys.stderr)
            passed = sum(right / len(self._prompts) >= target for target in self._targets)
            self.reached += [self.latest] * (passed - len(self.reached))
            control.should_training_stop |= passed == len(self._targets) or self.latest.seconds > self._max_seconds
        self._resumed_at = _now()

    def _score(self, target: float) -> tuple[int, int]:
        """How many answers are right, of how many. It stops once too many are wrong to reach the target."""
        right, tried, count = 0, 0, len(self._prompts)
        while tried < count and (right + count - tried) / count >= target:
            span = slice(tried, tried + ROWS_AT_ONCE)
            groups = self._sampler.sample(self._model, self._prompts[span], count=1)
            answers = [self._encoder.tokenizer.decode(one.completions[0], skip_special_tokens=True) for one in groups]
            right += int(sum(accuracy_reward(completions=answers, solution=self._solutions[span])))
            tried += len(groups)
        return right, tried


def learn(side: str, task: Task, seed: int) -> Outcome:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        sizes = [f"--train_rows={task.train_rows}", f"--test_rows={task.test_rows}"]
        scenes.main([f"--output_dir={folder}", *sizes, f"--seed={seed}"])
        checkpoint = find_checkpoint(task.model)
        encoder, data = checkpoint.encoder(max_pixels=MAX_PIXELS), DataOptions(folder, question_template="direct")
        train, test = ([load_row(row, encoder, []) for row in data.examples(Split(s), True)] for s in ("train", "test"))
        dataset = Dataset.from_list(
            [{"prompt": row.example.prompt, "images": row.images, "solution": row.example.solution} for row in train]
        )
        model, judge = checkpoint.load(dtype="float32"), Judge(task, test)
        freeze_vision(model)
        settings = {"output_dir": str(Path(folder, "run")), "num_train_epochs": task.epochs, "seed": seed}
        kind, args = _configured(side, task, SETTINGS | settings | {"use_cpu": not ON_GPU})
        rewards = find_rewards(REWARDS, args.max_completion_length)
        kind(model, rewards, args, dataset, processing_class=encoder.processor, callbacks=[judge]).train()
    return Outcome(judge.reached, judge.latest)


def _configured(side: str, task: Task, settings: dict[str, Any]) -> tuple[Any, Any]:
    settings["per_device_train_batch_size"] = PROMPTS_IN_A_STEP
    if side in DISTILLATION_SIDES:
        settings["teacher_model_name_or_path"] = task.teacher if side == "teacher" else task.model
        return DistillTrainer, DistillConfig(**settings | {"max_pixels": MAX_PIXELS} | DISTILLATION_SIDES[side])
    settings |= {"beta": 0.0, "loss_type": "grpo"} | GRPO_SIDES[side]
    if side != "trl":
        return GRPOTrainer, GRPOConfig(**settings)
    settings["per_device_train_batch_size"] *= settings["num_generations"]
    return trl.GRPOTrainer, trl.GRPOConfig(**settings)


def _on_one_thread(side: str, task: Task, seed: int) -> Outcome:
    if not ON_GPU:
        torch.set_num_threads(1)
    return learn(side, task, seed)


def table(outcomes: Mapping[str, Mapping[int, Outcome]], targets: Sequence[float]) -> str:
    """`outcomes` are by side and seed. A run that ended short of a target counts with its whole time, as a bound."""
    seeds = next(iter(outcomes.values()))
    rows = [["accuracy", "side", *(f"seed {seed}" for seed in seeds), "mean"]]
    for place, target in enumerate(targets):
        for side, by_seed in outcomes.items():
            runs = [("", o.reached[place]) if place < len(o.reached) else ("over ", o.end) for o in by_seed.values()]
            cells = [f"{over}{moment.seconds:.0f} s, {moment.step} steps" for over, moment in runs]
            mean = f"{max(over for over, _ in runs)}{statistics.fmean(moment.seconds for _, moment in runs):.0f} s"
            rows.append([f"{target:.0%}", side, *cells, mean])
    return markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--targets", "--target", nargs="+", type=float, default=[0.6, 0.8], help="held-out accuracies")
    parser.add_argument("--max_seconds", type=float, default=math.inf, help="end a run at its next check after this")
    flags = parser.parse_args()
    models = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM-500M-Instruct"
    task = Task(*models, sorted(flags.targets), max_seconds=flags.max_seconds)
    outcomes: dict[str, dict[int, Outcome]] = {side: {} for side in flags.sides}
    for seed in flags.seeds:
        for side in flags.sides:
            outcomes[side][seed] = in_own_process(_on_one_thread, side, task, seed)
            print(f"{side}, seed {seed}: {outcomes[side][seed]}", file=sys.stderr)
    print(f"{describe_machine(threads=1)}\n\n{table(outcomes, task.targets)}")


if __name__ == "__main__":
    main()
