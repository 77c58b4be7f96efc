"""Rule-based rewards. Importing them does not import torch."""

from open_r1.grading.verdict import grade
from open_r1.rewards.builtin import (
    accuracy_reward,
    anls_reward,
    boxed_format_reward,
    completion_text,
    format_reward,
    iou_1000_reward,
    iou_reward,
    iou_unscaled_reward,
    length_penalty,
    point_1000_reward,
    point_reward,
    point_unscaled_reward,
    relaxed_reward,
    vqa_reward,
)

__all__ = [
    "accuracy_reward",
    "anls_reward",
    "boxed_format_reward",
    "completion_text",
    "format_reward",
    "grade",
    "iou_1000_reward",
    "iou_reward",
    "iou_unscaled_reward",
    "length_penalty",
    "point_1000_reward",
    "point_reward",
    "point_unscaled_reward",
    "relaxed_reward",
    "vqa_reward",
]
