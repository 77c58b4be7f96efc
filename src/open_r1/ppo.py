"""Train with PPO: `torchrun src/open_r1/ppo.py FLAGS` or `open-r1 ppo FLAGS`."""

import sys
from collections.abc import Sequence

from open_r1.cli import run_command
from open_r1.config.arguments import parse_arguments
from open_r1.trainer import PPOTrainer, PPOVLLMTrainer
from open_r1.trainer.command import train

_MAIN_FLAGS = "reward_funcs max_completion_length num_ppo_epochs critic_model_name_or_path"


def main(argv: Sequence[str]) -> str:
    given = parse_arguments(argv, "ppo", "Train with PPO.", _MAIN_FLAGS)
    return train(given, PPOVLLMTrainer if given.training.use_vllm else PPOTrainer)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
