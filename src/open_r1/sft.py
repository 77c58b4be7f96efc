"""Train on given answers: `torchrun src/open_r1/sft.py FLAGS` or `open-r1 sft FLAGS`."""

import sys
from collections.abc import Sequence

from open_r1.cli import run_command
from open_r1.trainer import SFTConfig, SFTTrainer
from open_r1.trainer.arguments import parse_arguments
from open_r1.trainer.command import train


def main(argv: Sequence[str]) -> str:
    return train(parse_arguments(argv, SFTConfig, "open-r1 sft"), SFTTrainer)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
