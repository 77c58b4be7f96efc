"""The `open-r1` command."""

import contextlib
import functools
import importlib
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from open_r1.utils.errors import CheckFailed, Terminated, UsageError, is_out_of_space, suggestion
from open_r1.utils.processes import rank_logger

# Imported only when chosen: most of them load torch.
COMMANDS = {
    "check": ("open_r1.cli.check", "list what is wrong with a dataset"),
    "plan": ("open_r1.cli.plan", "estimate whether a training command fits your GPUs"),
    "launch": ("open_r1.cli.launch", "torchrun, but a run that is stopped gets the time to save"),
    "grpo": ("open_r1.grpo", "train with GRPO"),
    "eval": ("open_r1.cli.evaluate", "score checkpoints"),
    "generate": ("open_r1.cli.generate", "answer a question, or a file of them"),
    "report": ("open_r1.cli.report", "write an HTML page with a run's curves, findings and rollouts"),
    "sft": ("open_r1.sft", "train on given answers"),
    "dpo": ("open_r1.dpo", "train on chosen and rejected answers, with DPO"),
    "reward-model": ("open_r1.reward_model", "train a reward model on chosen and rejected answers"),
    "ppo": ("open_r1.ppo", "train with PPO"),
    "distill": ("open_r1.distill", "train on a teacher's scores of the model's own samples"),
    "sft-data": ("open_r1.cli.sft_data", "turn a run's correct rollouts into data for sft"),
    "compare": ("open_r1.cli.compare", "make a table of models and benchmarks, or test evaluations of the same rows"),
    "filter": ("open_r1.cli.filter_rows", "keep the rows that an evaluation solved at a middling rate"),
    "regrade": ("open_r1.cli.regrade", "grade saved predictions again"),
    "merge": ("open_r1.cli.merge", "fold a LoRA adapter into its base model, or write a model in 16 bits"),
    "verify-sharing": ("open_r1.cli.verify_sharing", "test whether a model of an unlisted family can share prompts"),
    "scenes": ("open_r1.cli.scenes", "draw counting scenes to train on"),
}


def run_command(command: Callable[[Sequence[str]], str], argv: Sequence[str]) -> int:
    """Print the command's result to standard output, and everything else to standard error."""
    rank = int(os.environ.get("RANK", "0"))
    is_main_process = rank == 0
    _log_to_stderr(rank)
    wants_help = not {"-h", "--help"}.isdisjoint(argv)
    try:
        with contextlib.redirect_stdout(sys.stdout if wants_help else sys.stderr):
            result = command(argv)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except CheckFailed as verdict:
        print(verdict)
        return 1
    except Terminated as stop:
        if is_main_process:
            print(stop, file=sys.stderr)
        return 130 if isinstance(stop, KeyboardInterrupt) else 143
    except KeyboardInterrupt:  # it goes on, so that a caller's loop stops too
        sys.excepthook = functools.partial(_without_ctrl_cs_traceback, sys.excepthook)
        raise
    except OSError as error:
        if not is_out_of_space(error):
            raise
        print(f"error: {error.strerror}. Make room, and run the command again.", file=sys.stderr)
        return 2
    if is_main_process:
        print(result)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    name, *flags = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        lines = [f"  {command:16}{summary}" for command, (_, summary) in COMMANDS.items()]
        print("usage: open-r1 COMMAND [--help] [FLAGS]\n", *lines, sep="\n")
        return 0
    return run_command(lambda flags: _load(name)(flags), flags)


def _load(name: str) -> Callable[[Sequence[str]], str]:
    if name not in COMMANDS:
        raise UsageError(f"Unknown command {name}.{suggestion(name, COMMANDS)} Commands: {', '.join(COMMANDS)}.")
    return importlib.import_module(COMMANDS[name][0]).main


def _without_ctrl_cs_traceback(hook: Callable[..., Any], kind: type, *details: Any) -> None:
    if kind is KeyboardInterrupt:
        print("Stopped by Ctrl-C.", file=sys.stderr)
    else:
        hook(kind, *details)


def _log_to_stderr(rank: int) -> None:
    """Show the first process's log, and of the others only what is their own."""
    logger, origin = logging.getLogger("open_r1"), f" on rank {rank}" if rank else ""
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.handlers[0].setFormatter(logging.Formatter(f"%(levelname)s{origin}: %(message)s"))
    logger.setLevel(logging.ERROR if rank else logging.INFO)
    rank_logger.setLevel(logging.WARNING)
    logger.propagate = False
