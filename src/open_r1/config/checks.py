"""Refusing what cannot work, by name, before any weights load. TRL finds some of these only at the first step."""

import importlib.util
import inspect
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import trl
from accelerate import ParallelismConfig
from accelerate.utils import is_peft_model
from transformers.integrations import get_available_reporting_integrations

from open_r1.config.grpo import GRPOConfig
from open_r1.distributed.backend import Backend, is_set
from open_r1.evaluation.validation import greedy_metrics
from open_r1.rewards.calling import reward_names
from open_r1.rewards.compute_score import PARTS
from open_r1.rewards.lookup import is_function
from open_r1.rl.functions import CONTRAST, UserFunctions
from open_r1.rl.turn_advantages import TURN_ADVANTAGES
from open_r1.runs.model_setup import is_reentrant
from open_r1.runs.options import (
    RolloutOptions,
    batch_lifetime,
    batches_in_flight,
    completions_in_a_step,
    steps_on_batches,
)
from open_r1.sampling.decoding import Decoding
from open_r1.tools.interaction import Interaction
from open_r1.tools.options import TurnOptions
from open_r1.utils.errors import UsageError, suggestion

logger = logging.getLogger(__name__)

Ranges = Mapping[str, tuple[Callable[[Any], bool], str]]  # name: (its test, the values that pass it)
Unsupported = Mapping[str, tuple[tuple[Any, ...], str]]  # name: (the values that leave it off, why it cannot be on)

_UNSUPPORTED: Unsupported = {
    "pad_to_multiple_of": ((None, "auto"), "packed sequences have no padding"),
    "remove_unused_columns": ((False, None), "columns are read by their names, and reward functions get them all"),
    "label_smoothing_factor": ((0,), "only the log-probs of the completion's own tokens are kept"),
    "train_sampling_strategy": (("random",), "use --shuffle_dataset false for the file's order"),
    "torch_compile": ((False,), "every packed sequence has another shape"),
    "dataloader_in_order": ((True,), "resuming, and reusing rollouts, need the batches in order"),
    "auto_find_batch_size": ((False,), "it would change the size of a step; --max_tokens_per_pass bounds memory"),
    "do_predict": ((False,), "use open-r1 eval"),
}
_RANGES: Ranges = {
    "beta": (lambda value: value >= 0, "0 or more"),
    "learning_rate": (lambda value: value >= 0, "0 or more"),
    "router_aux_loss_coef": (lambda value: value is None or value >= 0, "0 or more"),
    "ref_model_mixup_alpha": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "ref_model_sync_steps": (lambda value: value >= 1, "at least 1"),
    "max_tokens_per_pass": (lambda value: value >= 1, "at least 1"),
    "vision_cache_gb": (lambda value: value >= 0, "0, to keep nothing for later steps, or more"),
    "peak_tflops": (lambda value: value is None or value > 0, "above 0"),
    "logit_computation_mini_batch_size": (lambda value: value >= 0, "0, to choose by itself, or more"),
}
_UNSUPPORTED_IN_SAMPLING: Unsupported = {
    "use_transformers_continuous_batching": ((False,), "it takes no images, and shares no prompt")
}
_CHOICES = {
    "loss_type": ("grpo", "dapo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"),
    "scale_rewards": ("group", "batch", "none"),
    "importance_sampling_level": ("token", "sequence"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
}
_SAMPLING_RANGES: Ranges = {
    "temperature": (lambda value: value > 0, "above 0: a group needs different completions"),
    "top_p": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "top_k": (lambda value: value is None or value >= 0, "0, for no limit, or more"),
    "min_p": (lambda value: value is None or 0 <= value <= 1, "from 0 to 1"),
    "repetition_penalty": (lambda value: value > 0, "above 0"),
    "max_completion_length": (lambda value: value is None or value >= 1, "at least 1"),
    "num_iterations": (lambda value: value >= 1, "at least 1"),
    "curriculum_exploration": (lambda value: 0 < value < 1, "between 0 and 1"),
    "turn_gamma": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "gigpo_weight": (lambda value: value >= 0, "0 or more"),
    "max_staleness": (lambda value: value >= 0, "0 or more"),
    "max_stale_ratio": (lambda value: value >= 1, "at least 1"),
    "dynamic_sampling_rounds": (lambda value: value >= 1, "at least 1"),
}


def check_choices(args: Any, choices_of: Mapping[str, Sequence[str]]) -> None:
    for name, choices in choices_of.items():
        given = getattr(args, name)
        for value in given if isinstance(given, list) else [given]:
            if value not in choices:
                raise UsageError(f"--{name} cannot be {value}. Use one of {', '.join(choices)}.")


def check_ranges(args: Any, ranges: Ranges) -> None:
    for name, (is_valid, valid) in ranges.items():
        if hasattr(args, name) and not is_valid(getattr(args, name)):
            raise UsageError(f"--{name} is {getattr(args, name)}, and must be {valid}.")


def refuse_unsupported(args: Any, unsupported: Unsupported) -> None:
    for name, (off, reason) in unsupported.items():
        if getattr(args, name, off[0]) not in off:
            raise UsageError(f"--{name} cannot be honoured: {reason}. Leave it out.")


def check_metric_name(args: Any, known: Sequence[str]) -> None:
    """Refuse an unknown --metric_for_best_model. transformers would fail at the first validation."""
    if args.metric_for_best_model and (metric := args.metric_for_best_model.removeprefix("eval_")) not in known:
        raise UsageError(
            f"--metric_for_best_model cannot be {metric}.{suggestion(metric, known)} Use {', '.join(known)}."
        )


def check_arguments(args: Any, options: RolloutOptions, has_adapter: bool) -> None:
    """Refuse what no trainer can honour."""
    refuse_unsupported(args, _UNSUPPORTED)
    check_ranges(args, _RANGES)
    if getattr(args, "sync_ref_model", False) and (args.beta == 0 or has_adapter):
        raise UsageError("--sync_ref_model needs a reference model, and there is none with --beta 0 or --use_peft.")
    if args.ddp_find_unused_parameters and is_reentrant(args):
        raise UsageError(
            "--ddp_find_unused_parameters true and use_reentrant checkpointing would mark parameters ready twice. "
            "Leave one of them out."
        )
    is_launched_so = is_set("ACCELERATE_USE_PARALLELISM_CONFIG")
    layout = args.parallelism_config or (ParallelismConfig() if is_launched_so else None)
    if layout and layout.non_data_parallel_size > 1:
        raise UsageError(
            "--parallelism_config cannot be honoured with tp_size, cp_size or sp_size: each process takes rows of its "
            "own. Use --fsdp to split the weights, and --ulysses_size to split sequences."
        )
    if args.n_gpu > 1:
        raise UsageError(
            f"{args.n_gpu} GPUs are visible to one process. Start the run with torchrun --nproc_per_node={args.n_gpu}, "
            "or choose one GPU with CUDA_VISIBLE_DEVICES."
        )
    if args.use_liger_kernel:
        require("liger_kernel", "--use_liger_kernel")
    _check_optimizer(args, options, has_adapter)
    if "tensorboard" in args.report_to and "tensorboard" not in get_available_reporting_integrations():
        raise UsageError('--report_to tensorboard needs its extra. Install it with: pip install ".[tensorboard]"')
    for name in args.report_to:
        if name not in (installed := get_available_reporting_integrations()):
            raise UsageError(f"--report_to {name} is unknown or not installed. Use {', '.join(installed)} or none.")
    if args.save_strategy == "best" and args.metric_for_best_model is None:
        raise UsageError("--save_strategy best needs --metric_for_best_model, a metric of validation.")
    for name in ("offload", "every_n_layers", "selective"):
        if name in (args.gradient_checkpointing_kwargs or {}):
            raise UsageError(f"--gradient_checkpointing_kwargs cannot set {name}: only whole layers are checkpointed.")


def _check_optimizer(args: Any, options: RolloutOptions, has_adapter: bool) -> None:
    backend, optimizer = Backend.of(args), f"--optim {args.optim.value}"
    if args.optim.endswith("bit"):
        require("torchao" if "torch" in args.optim else "bitsandbytes", optimizer)
        if backend.fsdp:
            raise UsageError(f"{optimizer} cannot step FSDP's shards. Use --pure_bf16, DDP or DeepSpeed.")
    if not options.pure_bf16:
        return
    if backend.zero_stage is not None:
        raise UsageError("--pure_bf16 cannot be honoured: DeepSpeed keeps fp32 master weights.")
    if has_adapter:
        raise UsageError("--pure_bf16 cannot be honoured: an adapter is small, and stays in fp32.")
    if args.fp16:
        raise UsageError("--pure_bf16 cannot be honoured: --fp16 is another precision.")
    if args.optim not in ("adamw_torch", "adamw_torch_fused"):
        raise UsageError(f"--pure_bf16 cannot be honoured: it brings its own AdamW, in place of {optimizer}.")


def require(package: str, flag: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UsageError(f"{flag} needs the {package} package, which is not installed: pip install {package}")


def uses_peft(model: Any, trl_arguments: Mapping[str, Any]) -> bool:
    return trl_arguments.get("peft_config") is not None or (not isinstance(model, str) and is_peft_model(model))


def check_rollout_arguments(
    args: trl.GRPOConfig, options: RolloutOptions, reward_count: int, may_lack_rewards: bool = False
) -> None:
    check_choices(args, _CHOICES)
    Decoding.of(options)  # which refuses what it does not know
    check_ranges(args, _SAMPLING_RANGES)
    refuse_unsupported(args, _UNSUPPORTED_IN_SAMPLING)
    if reward_count == 0 and not may_lack_rewards:
        raise UsageError("--reward_funcs is empty. Name at least one reward.")
    if args.reward_weights is not None and len(args.reward_weights) != reward_count:
        raise UsageError(f"--reward_weights has {len(args.reward_weights)} values for {reward_count} --reward_funcs.")
    if options.dynamic_sampling_rounds != RolloutOptions.dynamic_sampling_rounds and not options.dynamic_sampling:
        raise UsageError("--dynamic_sampling_rounds has no effect without --dynamic_sampling.")
    if options.curriculum_exploration != RolloutOptions.curriculum_exploration and not options.curriculum:
        raise UsageError("--curriculum_exploration has no effect without --curriculum.")
    _check_staleness(args, options)


def _check_staleness(args: trl.GRPOConfig, options: RolloutOptions) -> None:
    if not options.max_staleness:
        if options.max_stale_ratio != RolloutOptions.max_stale_ratio:
            raise UsageError("--max_stale_ratio has no effect without --max_staleness.")
        return
    if options.score_original_images:
        raise UsageError(
            "--max_staleness cannot be honoured with --score_original_images: the log-probs that it corrects by would "
            "be of other images."
        )
    if batches_in_flight(options.max_staleness, args.gradient_accumulation_steps, batch_lifetime(args)) < 2:
        raise UsageError(
            f"--max_staleness {options.max_staleness} lets no batch start early, since each is trained on for "
            f"{steps_on_batches(args, 1)} steps. Use at least {steps_on_batches(args, 2) - 1}, or leave it out."
        )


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
        for name, is_given in unread.items():
            if is_given:
                logger.warning(f"--{name} has an effect only if --loss_func {function.name} reads it from `settings`.")
    if options.score_original_images and functions.images_func is None:
        raise UsageError("--score_original_images has no effect without --images_func.")
    if options.score_original_images and uses_vllm:
        raise UsageError(
            "--score_original_images cannot be honoured with vLLM, whose log-probs would be of other images."
        )
    readers = list(filter(None, [functions.loss_func, *functions.token_functions]))
    if functions.contrast_images_func and not any(function.takes(CONTRAST) for function in readers):
        raise UsageError(f"--contrast_images_func has no effect: no --loss_func or token function takes {CONTRAST}.")
    for function in readers:
        if function.needs(CONTRAST) and not functions.contrast_images_func:
            raise UsageError(f"--{function.flag} {function.name} takes {CONTRAST}, which needs --contrast_images_func.")
    if options.curriculum and functions.next_rows_func is not None:
        raise UsageError("--curriculum and --next_rows_func both choose each batch's rows. Leave one out.")
    for function in filter(None, (functions.images_func, functions.contrast_images_func, functions.next_rows_func)):
        if args.generation_batch_size // args.world_size % args.num_generations:
            raise UsageError(f"--{function.flag} needs each group on one process. Use open_r1.trainer.GRPOConfig.")


def check_turns(args: trl.GRPOConfig, options: RolloutOptions, interaction: Interaction | None) -> None:
    """Refuse what does not go with this run's turns, or with its having none."""
    check_choices(options, {"turn_advantage": TURN_ADVANTAGES})
    kind, has_window = options.turn_advantage, interaction is not None and interaction.window is not None
    has_own_advantages = options.advantage_func or args.multi_objective_aggregation == "normalize_then_sum"
    if kind != "episode" and interaction is None:
        raise UsageError(f"--turn_advantage {kind} has no effect without --environment or --tools.")
    if kind == "episode" and options.turn_gamma != RolloutOptions.turn_gamma:
        raise UsageError("--turn_gamma has no effect without --turn_advantage discounted or gigpo.")
    if kind != "gigpo" and options.gigpo_weight != RolloutOptions.gigpo_weight:
        raise UsageError("--gigpo_weight has no effect without --turn_advantage gigpo.")
    if kind == "discounted" and has_own_advantages:
        raise UsageError(
            "--turn_advantage discounted reads no episode's advantage, so --advantage_func and normalize_then_sum "
            "would have no effect. Use gigpo, or --token_advantage_func."
        )
    if interaction is not None and options.score_original_images:
        raise UsageError("--score_original_images cannot be honoured: tools would have seen the other images.")
    if has_window and options.contrast_images_func:
        raise UsageError(
            "--contrast_images_func cannot be honoured with --keep_images or --history_func: each turn has a prompt of "
            "its own."
        )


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


def refuse_rollout_func(trl_arguments: Mapping[str, Any]) -> None:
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
    is_a_part = f"{PARTS}/" in (args.metric_for_best_model or "")  # which only a reward's first call shows
    if not (several_datasets or is_a_part or also_samples_groups(args, rewards)):
        check_metric_name(args, [*greedy_metrics(rewards, tasks), "loss"])
