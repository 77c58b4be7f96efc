"""Rule-based rewards. Importing them does not import torch."""

from open_r1.rewards.builtin import accuracy_reward, format_reward

__all__ = ["accuracy_reward", "format_reward"]
