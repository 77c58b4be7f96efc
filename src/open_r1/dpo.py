"""Train on pairs with DPO: `torchrun src/open_r1/dpo.py FLAGS` or `open-r1 dpo FLAGS`."""

import sys
from collections.abc import Sequence

from open_r1.cli import run_command
from open_r1.trainer import DPOConfig, DPOTrainer
from open_r1.trainer.arguments import parse_arguments
from open_r1.trainer.command import train


def main(argv: Sequence[str]) -> str:
    return train(parse_arguments(argv, DPOConfig, "open-r1 dpo"), DPOTrainer)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
