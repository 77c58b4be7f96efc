"""The subclasses of TRL's trainers. Nothing outside this package and the entry scripts imports TRL."""

from open_r1.trainer.config import GRPOConfig
from open_r1.trainer.grpo_trainer import Qwen2VLGRPOTrainer

__all__ = ["GRPOConfig", "Qwen2VLGRPOTrainer"]
