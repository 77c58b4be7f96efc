"""What the trainers that sample refuse, beside what `checks.py` does."""

import inspect
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import trl

from open_r1.config.checks import (
    Ranges,
    Unsupported,
    check_choices,
    check_metric_name,
    check_ranges,
    refuse_unsupported,
)
from open_r1.config.grpo import GRPOConfig
from open_r1.evaluation.validation import greedy_metrics
from open_r1.rewards.calling import reward_names
from open_r1.rewards.lookup import is_function
from open_r1.rl.functions import UserFunctions
from open_r1.runs.options import RolloutOptions, completions_in_a_step
from open_r1.sampling.decoding import DECODINGS
from open_r1.tools.options import TurnOptions
from open_r1.utils.errors import UsageError

logger = logging.getLogger(__name__)

_UNSUPPORTED: Unsupported = {
    "use_transformers_continuous_batching": ((False,), "it takes no images, and shares no prompt")
}
_CHOICES = {
    "loss_type": ("grpo", "dapo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"),
    "scale_rewards": ("group", "batch", "none"),
    "importance_sampling_level": ("token", "sequence"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
}
_RANGES: Ranges = {
    "temperature": (lambda value: value > 0, "above 0: a group needs different completions"),
    "top_p": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "top_k": (lambda value: value is None or value >= 0, "0, for no limit, or more"),
    "min_p": (lambda value: value is None or 0 <= value <= 1, "from 0 to 1"),
    "repetition_penalty": (lambda value: value > 0, "above 0"),
    "max_completion_length": (lambda value: value is None or value >= 1, "at least 1"),
    "num_iterations": (lambda value: value >= 1, "at least 1"),
    "curriculum_exploration": (lambda value: 0 < value < 1, "between 0 and 1"),
    "dynamic_sampling_rounds": (lambda value: value >= 1, "at least 1"),
}


def check_rollout_arguments(
    args: trl.GRPOConfig, options: RolloutOptions, reward_count: int, may_lack_rewards: bool = False
) -> None:
    check_choices(args, _CHOICES)
    check_choices(options, {"decoding": DECODINGS})
    check_ranges(args, _RANGES)
    refuse_unsupported(args, _UNSUPPORTED)
    if reward_count == 0 and not may_lack_rewards:
        raise UsageError("--reward_funcs is empty. Name at least one reward.")
    if args.reward_weights is not None and len(args.reward_weights) != reward_count:
        raise UsageError(f"--reward_weights has {len(args.reward_weights)} values for {reward_count} --reward_funcs.")
    if options.dynamic_sampling_rounds != RolloutOptions.dynamic_sampling_rounds and not options.dynamic_sampling:
        raise UsageError("--dynamic_sampling_rounds has no effect without --dynamic_sampling.")
    if options.curriculum_exploration != RolloutOptions.curriculum_exploration and not options.curriculum:
        raise UsageError("--curriculum_exploration has no effect without --curriculum.")


def check_functions(args: trl.GRPOConfig, options: RolloutOptions, functions: UserFunctions, uses_vllm: bool) -> None:
    """Refuse the flags that a user's functions would leave without effect."""
    if (function := functions.advantage_func) is not None:
        if args.multi_objective_aggregation == "normalize_then_sum":
            raise UsageError(
                "--multi_objective_aggregation normalize_then_sum is a way to compute advantages, and so is "
                "--advantage_func. Leave one out: the function also gets `rewards_per_func`."
            )
        if args.scale_rewards == "batch" and not function.names("scale_rewards"):
            raise UsageError(f"--scale_rewards batch has no effect: --advantage_func {function.name} does not name it.")
    if (function := functions.loss_func) is not None and not function.names("settings"):
        unread = {"importance_sampling_level": args.importance_sampling_level != "token", "delta": args.delta}
        for name in filter(unread.get, unread):
            logger.warning(f"--{name} has an effect only if --loss_func {function.name} reads it from `settings`.")
    if options.score_original_images and functions.images_func is None:
        raise UsageError("--score_original_images has no effect without --images_func.")
    if options.score_original_images and uses_vllm:
        raise UsageError(
            "--score_original_images cannot be honoured with vLLM, whose log-probs would be of other images."
        )
    if options.curriculum and functions.next_rows_func is not None:
        raise UsageError("--curriculum and --next_rows_func both choose each batch's rows. Leave one out.")
    for function in filter(None, (functions.images_func, functions.next_rows_func)):
        if args.generation_batch_size // args.world_size % args.num_generations:
            raise UsageError(f"--{function.flag} needs each group on one process. Use open_r1.trainer.GRPOConfig.")


def check_whole_groups(args: trl.GRPOConfig, rewards: Sequence[Any]) -> None:
    """Refuse a reward that looks at groups where a plain TRL config splits them between processes."""
    is_split = args.generation_batch_size // args.world_size % args.num_generations or (
        args.eval_strategy != "no"
        and args.per_device_eval_batch_size % (args.num_generations_eval or args.num_generations)
    )
    for reward, name in zip(rewards, reward_names(rewards), strict=True):
        if is_split and "group_index" in inspect.signature(reward).parameters:
            raise UsageError(
                f"The reward function {name} takes group_index, and these batch sizes split groups between processes. "
                "Make them multiples of num_generations, or use open_r1.trainer.GRPOConfig."
            )


def refuse_multi_turn(trl_arguments: dict[str, Any]) -> None:
    if trl_arguments.get("rollout_func"):
        raise UsageError(
            "`rollout_func` cannot be honoured: a group's completions must be sampled here, from one prompt. "
            "Use `tools`, `environment_factory` or `environment`."
        )


def turn_options(args: trl.GRPOConfig, options: RolloutOptions, keywords: Mapping[str, Any]) -> TurnOptions:
    """Return the flags of several turns, with the trainer's keywords over them. TRL counts the later turns."""
    given = TurnOptions.of(SimpleNamespace(**keywords), options)
    if (later_turns := args.max_tool_calling_iterations) is None:
        return given
    if given.max_turns not in (None, later_turns + 1):
        raise UsageError(f"--max_tool_calling_iterations {later_turns} means --max_turns {later_turns + 1}. Give one.")
    has_turns = given.tools or given.environment or keywords.get("environment_factory")
    return replace(given, max_turns=later_turns + 1) if has_turns else given


def check_enough_rows(args: trl.GRPOConfig, usable_rows: int, skipped_rows: int) -> None:
    needed = max(args.generation_batch_size, completions_in_a_step(args) // args.num_iterations) // args.num_generations
    if usable_rows < needed:
        skipped = f" ({skipped_rows} more are skipped)" if skipped_rows else ""
        raise UsageError(
            f"The dataset has {usable_rows} usable rows{skipped}, and one step needs {needed}. Add rows, or lower "
            "--per_device_train_batch_size, --gradient_accumulation_steps or the number of processes."
        )


def also_samples_groups(args: trl.GRPOConfig, rewards: Sequence[Any]) -> bool:
    """Whether validation also samples a group for each row and computes its loss, as TRL's does."""
    wants_loss = args.metric_for_best_model in ("loss", "eval_loss")
    is_asked_for = wants_loss or args.num_generations_eval is not None or not isinstance(args, GRPOConfig)
    return is_asked_for or not all(map(is_function, rewards))


def check_best_metric(
    args: trl.GRPOConfig, rewards: Sequence[Any], several_datasets: bool, tasks: Iterable[str] = ()
) -> None:
    if not several_datasets and not also_samples_groups(args, rewards):
        check_metric_name(args, [*greedy_metrics(rewards, tasks), "loss"])
