"""Running trainers in this process, and reading what they did."""

import re
from pathlib import Path

import torch
from transformers import TrainerCallback

from open_r1.trainer import GRPOConfig, Qwen2VLGRPOTrainer
from tests.support import data, plain

SMALL_RUN = {
    "num_generations": 4,
    "max_completion_length": 6,
    "max_steps": 1,
    "logging_steps": 1,
    "save_strategy": "no",
    "gradient_checkpointing": False,
    "disable_tqdm": True,
    "max_grad_norm": 0.0,
}


def token_reward(completion_ids, **columns):
    """Arbitrary, but different for nearly all completions."""
    return [sum(ids) % 17 / 17 for ids in completion_ids]


class KeepGradients(TrainerCallback):
    def __init__(self):
        self.by_step = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.by_step.append(plain.gradients(model))


def make_trainer(model, output_dir, dataset=None, rewards=token_reward, trainer_options=None, **flags):
    own = {"per_device_train_batch_size": 2, "held_out_overlap": "keep"}  # tests validate on their training rows
    args = GRPOConfig(output_dir=str(output_dir), **own | SMALL_RUN | flags)
    dataset = data.dataset() if dataset is None else dataset
    return Qwen2VLGRPOTrainer(model, rewards, args, dataset, **trainer_options or {})


def train(trainer):
    """Train, and return each step's gradients."""
    keeper = KeepGradients()
    trainer.add_callback(keeper)
    trainer.train()
    return keeper.by_step


def perturb(model, scale=0.02):
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn(parameter.shape, generator=generator) * scale * parameter.abs().mean())


def rollouts(output_dir):
    return [record for file in sorted(Path(output_dir, "rollouts").glob("*.jsonl")) for record in data.read_jsonl(file)]


def completions(output_dir):
    return [record["completion_ids"] for record in rollouts(output_dir)]


def metrics(output_dir):
    return data.read_jsonl(Path(output_dir, "metrics.jsonl"))


def vision_tower(model):
    return next(part for name, part in model.model.named_children() if name.startswith("vis"))


def record_calls(module, measure):
    """A list that gains `measure(args, kwargs)` at each call of the module."""
    calls = []
    module.register_forward_pre_hook(lambda _, args, kwargs: calls.append(measure(args, kwargs)), with_kwargs=True)
    return calls


def row_reward(solution, **columns):
    """The same for all of a prompt's completions."""
    return [float(text.split()[1]) for text in solution]


def odd_rows_reward(completion_ids, solution, **columns):
    """Rows with an even number have no signal."""
    is_odd = [int(re.search(r"\d+", text)[0]) % 2 for text in solution]
    return [reward * odd for reward, odd in zip(token_reward(completion_ids), is_odd, strict=True)]
