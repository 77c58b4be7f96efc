"""Train on given answers: `torchrun src/open_r1/sft.py FLAGS` or `open-r1 sft FLAGS`."""

import sys
from collections.abc import Sequence

from open_r1.cli import run_command
from open_r1.config.arguments import parse_arguments
from open_r1.trainer import SFTTrainer
from open_r1.trainer.command import train

_MAIN_FLAGS = "question_template max_length num_train_epochs"


def main(argv: Sequence[str]) -> str:
    given = parse_arguments(argv, "sft", "Train on given answers.", _MAIN_FLAGS)
    return train(given, SFTTrainer)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
