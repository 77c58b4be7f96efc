"""Train a reward model on pairs: `torchrun src/open_r1/reward_model.py FLAGS` or `open-r1 reward-model FLAGS`."""

import sys
from collections.abc import Sequence

from open_r1.cli import run_command
from open_r1.trainer import RewardConfig, RewardTrainer
from open_r1.trainer.arguments import parse_arguments
from open_r1.trainer.command import train


def main(argv: Sequence[str]) -> str:
    return train(parse_arguments(argv, RewardConfig, "open-r1 reward-model"), RewardTrainer)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
