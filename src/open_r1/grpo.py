"""Train with GRPO: `torchrun src/open_r1/grpo.py FLAGS` or `open-r1 grpo FLAGS`."""

import sys
from collections.abc import Sequence

from open_r1.cli import run_command
from open_r1.config.arguments import parse_arguments
from open_r1.trainer import GRPOTrainer, GRPOVLLMTrainer
from open_r1.trainer.command import train

_MAIN_FLAGS = "reward_funcs question_template num_generations max_completion_length beta"


def main(argv: Sequence[str], counts_completions: bool = False) -> str:
    given = parse_arguments(argv, "grpo", "Train with GRPO.", _MAIN_FLAGS, counts_completions)
    return train(given, GRPOVLLMTrainer if given.training.use_vllm else GRPOTrainer)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
