"""Train on pairs with DPO: `torchrun src/open_r1/dpo.py FLAGS` or `open-r1 dpo FLAGS`."""

import sys
from collections.abc import Sequence

from open_r1.cli import run_command
from open_r1.config.arguments import parse_arguments
from open_r1.trainer import DPOTrainer
from open_r1.trainer.command import train

_MAIN_FLAGS = "question_template max_length beta"


def main(argv: Sequence[str]) -> str:
    given = parse_arguments(argv, "dpo", "Train on chosen and rejected answers, with DPO.", _MAIN_FLAGS)
    return train(given, DPOTrainer)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
