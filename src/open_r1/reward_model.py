"""Train a reward model on pairs: `torchrun src/open_r1/reward_model.py FLAGS` or `open-r1 reward-model FLAGS`."""

import sys
from collections.abc import Sequence

from open_r1.cli import run_command
from open_r1.config.arguments import parse_arguments
from open_r1.trainer import RewardTrainer
from open_r1.trainer.command import train

_MAIN_FLAGS = "question_template max_length num_train_epochs"


def main(argv: Sequence[str]) -> str:
    given = parse_arguments(argv, "reward-model", "Train a reward model on chosen and rejected answers.", _MAIN_FLAGS)
    return train(given, RewardTrainer)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
