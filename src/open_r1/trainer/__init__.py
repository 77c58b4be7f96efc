"""The subclasses of TRL's trainers. Nothing outside this package and the entry scripts imports TRL."""

from open_r1.trainer.config import GRPOConfig
from open_r1.trainer.grpo_trainer import Qwen2VLGRPOTrainer
from open_r1.trainer.vllm_trainer import Qwen2VLGRPOVLLMTrainer

__all__ = ["GRPOConfig", "Qwen2VLGRPOTrainer", "Qwen2VLGRPOVLLMTrainer"]
