"""The RL step's context, with no trainer behind it."""

import torch
from transformers import TrainerState

from open_r1.distributed.interruptions import Interruptions
from open_r1.rl.context import LoopState, RewardSettings, StepContext
from open_r1.utils.processes import ONE_PROCESS


def step_context(sizes, loss_settings, rewards=(), accumulation_steps=1, report=lambda name, value: None):
    reward_settings = RewardSettings(rewards, [reward.__name__ for reward in rewards], torch.ones(len(rewards)))
    loop = LoopState(TrainerState(), accumulation_steps=accumulation_steps)
    sources = (lambda: loss_settings), (lambda: reward_settings), (lambda: loop)
    return StepContext(sizes, ONE_PROCESS, Interruptions(ONE_PROCESS), *sources, report)
