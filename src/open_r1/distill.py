"""Distil a teacher on the student's own samples: `torchrun src/open_r1/distill.py FLAGS` or `open-r1 distill FLAGS`."""

import sys
from collections.abc import Sequence

from open_r1.cli import run_command
from open_r1.config.arguments import parse_arguments
from open_r1.trainer import DistillTrainer, DistillVLLMTrainer
from open_r1.trainer.command import train

_MAIN_FLAGS = "teacher_model_name_or_path teacher_hint beta grpo_weight max_completion_length"


def main(argv: Sequence[str]) -> str:
    given = parse_arguments(argv, "distill", "Train with on-policy distillation.", _MAIN_FLAGS)
    return train(given, DistillVLLMTrainer if given.training.use_vllm else DistillTrainer)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
