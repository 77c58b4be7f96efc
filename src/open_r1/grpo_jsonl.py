"""GRPO under VLM-R1's script name. As there, and unlike in `grpo.py`, the training batch size counts completions."""

import sys
from collections.abc import Sequence

from open_r1 import grpo
from open_r1.cli import run_command


def main(argv: Sequence[str]) -> str:
    return grpo.main(argv, counts_completions=True)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
