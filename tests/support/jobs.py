"""Training commands in this process, and what they leave in their folder."""

import json
from dataclasses import dataclass
from pathlib import Path

from transformers import DefaultFlowCallback

from open_r1.cli import main
from tests.support import data
from tests.support.launching import small_run

TRAINERS = ("grpo", "ppo", "sft", "dpo", "reward-model")
FOUR_STEPS = ["--max_steps=4", "--save_steps=2", "--per_device_train_batch_size=2", "--lr_scheduler_type=constant"]
FOUR_STEPS += ["--learning_rate=1e-2", "--adam_epsilon=1e-2", "--max_grad_norm=1e3", "--gradient_checkpointing=false"]
OTHER_OPTIMIZER = ["--learning_rate=3e-2", "--weight_decay=0.5", "--adam_beta1=0.5", "--adam_epsilon=1e-3"]
OTHER_OPTIMIZER += ["--max_grad_norm=0.05"]


def write_rows(folder, columns=lambda row: {}):
    pair = {"chosen": "yes", "rejected": "no"}
    return Path(data.write_r1v_file(folder, [[(56, 56)]] * 6, lambda row: pair | columns(row)))


@dataclass
class Job:
    model: Path
    rows: Path
    folder: Path
    command: str = "grpo"

    @property
    def held_out(self):
        """A file of the same kind, with other questions."""
        rows = [row | {"problem": f"Held out: {row['problem']}"} for row in data.read_jsonl(self.rows)]
        return data.write_jsonl(self.rows.with_name("held-out.jsonl"), rows)

    def arguments(self, *flags):
        given = [f"--model_name_or_path={self.model}", f"--dataset_name={self.rows}", f"--output_dir={self.folder}"]
        return [self.command, *given, *small_run(self.command), *FOUR_STEPS, *map(str, flags)]

    def __call__(self, *flags):
        return main(self.arguments(*flags))

    def resume(self, *flags, step=None):
        source = "true" if step is None else self.folder / f"checkpoint-{step}"
        return self(f"--resume_from_checkpoint={source}", *flags)

    def evaluate(self, output_dir, model=None):
        given = [f"--model_name_or_path={model or self.folder}", f"--dataset_name={self.rows}"]
        return main(["eval", *given, f"--output_dir={output_dir}", "--max_completion_length=2"])

    def read(self, name="run.json"):
        return json.loads((self.folder / name).read_text())


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != ".lock")
    return {str(file.relative_to(folder)): (file.read_bytes(), file.stat().st_mtime_ns) for file in files}


def after_step(monkeypatch, step, action):
    """Call `action` with a callback's keywords once that step has ended."""
    flow = DefaultFlowCallback.on_step_end

    def on_step_end(self, args, state, control, **parts):
        if state.global_step == step:
            action(args=args, **parts)
        return flow(self, args, state, control, **parts)

    monkeypatch.setattr(DefaultFlowCallback, "on_step_end", on_step_end)


def switch_optimizer(args, optimizer, lr_scheduler, **others):
    """What `OTHER_OPTIMIZER` says, done by hand in a run that never stops."""
    args.max_grad_norm, lr_scheduler.base_lrs = 0.05, [3e-2] * 2
    for group, decay in zip(optimizer.param_groups, (0.5, 0.0), strict=True):
        group.update(lr=3e-2, weight_decay=decay, betas=(0.5, 0.999), eps=1e-3)


class Creates:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)
