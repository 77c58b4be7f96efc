"""Rule-based rewards. Importing them does not import torch."""

from open_r1.rewards.builtin import (
    accuracy_reward,
    completion_text,
    format_reward,
    grade,
    iou_1000_reward,
    iou_reward,
    iou_unscaled_reward,
    length_penalty,
)

__all__ = [
    "accuracy_reward",
    "completion_text",
    "format_reward",
    "grade",
    "iou_1000_reward",
    "iou_reward",
    "iou_unscaled_reward",
    "length_penalty",
]
