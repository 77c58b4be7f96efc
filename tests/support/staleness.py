"""Runs under `--max_staleness`, and their gradient by its formula."""

import copy

import pytest
import torch
from transformers import TrainerCallback

from tests.support import plain
from tests.support.checkpoints import load
from tests.support.training import metrics, train

# A sixth of a tiny checkpoint's tokens end a completion, so lengths are uneven.
UNEVEN = {"max_completion_length": 24, "max_steps": 6, "learning_rate": 1e-3, "lr_scheduler_type": "constant"}


def essentials(records):
    return [(one["step"], one["row"], one["completion_ids"], one["rewards"]) for one in records]


def assert_formula_on_stale_tokens(trainer, folder, rows):
    """Train, and work each step's gradient out with plain transformers, from the weights of each step."""
    weights, batches, args, limit = [], [], trainer.args, trainer.args.max_stale_ratio

    class Keep(TrainerCallback):
        def on_pre_optimizer_step(self, *arguments, **parts):
            weights.append(copy.deepcopy(trainer.model.state_dict()))
            batches.append(trainer._own_step.buffer._batch.trajectories)

    trainer.add_callback(Keep())
    gradients, (model, processor), truncated = train(trainer), load(folder), 0

    def log_probs(one, step):
        model.load_state_dict(weights[step])
        return plain.log_probs(model, processor, rows[one.row.example.place.row], one.token_ids, args.temperature)[0]

    for step, (batch, log) in enumerate(zip(batches, metrics(args.output_dir), strict=True)):
        model.zero_grad()
        ratios = []
        for one in batch:
            with torch.no_grad():
                by_step = {at: log_probs(one, at) for at in {0, *one.drawn_at.tolist()}}
            drawn_with = torch.stack([by_step[at][place] for place, at in enumerate(one.drawn_at.tolist())])
            now = log_probs(one, step)
            ratio, to_reference = (now.detach() - drawn_with).exp(), by_step[0] - now
            losses = -ratio.clamp(max=limit) * one.advantage * now + args.beta * (to_reference.exp() - to_reference - 1)
            (losses.mean() / len(batch)).backward()
            if one.advantage or args.beta:
                ratios.append(ratio)
        plain.assert_same_gradients(gradients[step], plain.gradients(model))
        ratio, ages = torch.cat(ratios), step - torch.cat([one.drawn_at for one in batch]).float()
        size = ratio.sum() ** 2 / ratio.square().sum() / len(ratio)
        assert log["staleness/effective_sample_size"] == pytest.approx(size.item(), rel=1e-3)
        assert (log["staleness/mean"], log["staleness/max"]) == pytest.approx((ages.mean().item(), ages.max().item()))
        truncated += (ratio > limit).sum()
    assert truncated and max(log["staleness/max"] for log in metrics(args.output_dir)) == args.max_staleness
    return batches
