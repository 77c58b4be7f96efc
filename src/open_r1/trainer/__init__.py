"""The subclasses of TRL's trainers. Nothing outside this package knows a trainer, or TRL's private names."""

# ruff: noqa: E402
from open_r1.patches import import_bitsandbytes_offline

import_bitsandbytes_offline()

from open_r1.config.distill import DistillConfig
from open_r1.config.grpo import GRPOConfig
from open_r1.config.ppo import PPOConfig
from open_r1.config.supervised import DPOConfig, RewardConfig, SFTConfig
from open_r1.trainer.distill_trainer import DistillTrainer, DistillVLLMTrainer
from open_r1.trainer.dpo_trainer import DPOTrainer
from open_r1.trainer.grpo_trainer import GRPOTrainer, GRPOVLLMTrainer, Qwen2VLGRPOTrainer, Qwen2VLGRPOVLLMTrainer
from open_r1.trainer.ppo_trainer import PPOTrainer, PPOVLLMTrainer
from open_r1.trainer.reward_trainer import RewardTrainer
from open_r1.trainer.sft_trainer import SFTTrainer

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "DistillConfig",
    "DistillTrainer",
    "DistillVLLMTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "GRPOVLLMTrainer",
    "PPOConfig",
    "PPOTrainer",
    "PPOVLLMTrainer",
    "Qwen2VLGRPOTrainer",
    "Qwen2VLGRPOVLLMTrainer",
    "RewardConfig",
    "RewardTrainer",
    "SFTConfig",
    "SFTTrainer",
]
