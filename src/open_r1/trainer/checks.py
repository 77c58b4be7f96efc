"""Refusing what cannot work, by name, before any weights load. TRL finds some of these only at the first step."""

import importlib.util
from typing import Any

import trl
from transformers.integrations import get_available_reporting_integrations

from open_r1.engines.engine import Engine
from open_r1.errors import UsageError
from open_r1.trainer.config import PromptOptions

_CHOICES = {
    "loss_type": ("grpo", "dapo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"),
    "scale_rewards": ("group", "batch", "none"),
    "importance_sampling_level": ("token", "sequence"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
}
# name: (the values that leave it switched off, why it cannot be honoured)
_UNSUPPORTED = {
    "use_transformers_continuous_batching": ((False,), "it takes no images, and shares no prompt"),
    "pad_to_multiple_of": ((None, "auto"), "packed rows have no padding"),
    "remove_unused_columns": ((False, None), "every column goes to the reward functions"),
    "label_smoothing_factor": ((0,), "GRPO has no labels"),
    "train_sampling_strategy": (("random",), "rows come in groups; use --shuffle_dataset false for the file's order"),
    "torch_compile": ((False,), "every packed row has another shape"),
    "dataloader_in_order": ((True,), "a batch of rollouts is reused over consecutive batches of rows"),
    "auto_find_batch_size": ((False,), "it would split groups and change the size of a step"),
    "do_predict": ((False,), "use open-r1 eval"),
}
_RANGES = {
    "temperature": (lambda value: value > 0, "above 0: a group needs different completions"),
    "top_p": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "top_k": (lambda value: value is None or value >= 0, "0, for no limit, or more"),
    "min_p": (lambda value: value is None or 0 <= value <= 1, "from 0 to 1"),
    "repetition_penalty": (lambda value: value > 0, "above 0"),
    "max_completion_length": (lambda value: value is not None and value >= 1, "at least 1"),
    "num_iterations": (lambda value: value >= 1, "at least 1"),
    "beta": (lambda value: value >= 0, "0 or more"),
    "learning_rate": (lambda value: value >= 0, "0 or more"),
    "max_prompt_length": (lambda value: value is None or value >= 1, "at least 1"),
    "ref_model_mixup_alpha": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "ref_model_sync_steps": (lambda value: value >= 1, "at least 1"),
    "max_tokens_per_pass": (lambda value: value >= 1, "at least 1"),
    "vision_cache_gb": (lambda value: value >= 0, "0, to keep nothing for later steps, or more"),
    "dynamic_sampling_rounds": (lambda value: value >= 1, "at least 1"),
    "peak_tflops": (lambda value: value is None or value > 0, "above 0"),
    "logit_computation_mini_batch_size": (lambda value: value >= 0, "0, to choose by itself, or more"),
}


def check_arguments(
    args: trl.GRPOConfig, options: PromptOptions, reward_count: int, uses_peft: bool, has_eval_rows: bool
) -> None:
    for name, choices in _CHOICES.items():
        if getattr(args, name) not in choices:
            raise UsageError(f"--{name} cannot be {getattr(args, name)}. Use one of {', '.join(choices)}.")
    for name, (off, reason) in _UNSUPPORTED.items():
        if getattr(args, name, off[0]) not in off:
            raise UsageError(f"--{name} cannot be honoured: {reason}. Leave it out.")
    for name, (is_valid, valid) in _RANGES.items():
        value = getattr(options if hasattr(options, name) else args, name)
        if not is_valid(value):
            raise UsageError(f"--{name} is {value}, and must be {valid}.")

    if reward_count == 0:
        raise UsageError("--reward_funcs is empty. Name at least one reward.")
    if args.reward_weights is not None and len(args.reward_weights) != reward_count:
        raise UsageError(f"--reward_weights has {len(args.reward_weights)} values for {reward_count} --reward_funcs.")
    if args.sync_ref_model and (args.beta == 0 or uses_peft):
        raise UsageError("--sync_ref_model needs a reference model, and there is none with --beta 0 or --use_peft.")
    if options.dynamic_sampling_rounds != PromptOptions.dynamic_sampling_rounds and not options.dynamic_sampling:
        raise UsageError("--dynamic_sampling_rounds has no effect without --dynamic_sampling.")
    if args.n_gpu > 1:
        raise UsageError(
            f"{args.n_gpu} GPUs are visible to one process. Start the run with torchrun --nproc_per_node={args.n_gpu}, "
            "or choose one GPU with CUDA_VISIBLE_DEVICES."
        )
    if args.use_liger_kernel:
        require("liger_kernel", "--use_liger_kernel")
    _check_optimizer(args, options, uses_peft)
    for name in args.report_to:
        if name not in (installed := get_available_reporting_integrations()):
            raise UsageError(f"--report_to {name} is unknown or not installed. Use {', '.join(installed)} or none.")
    if (args.eval_on_start or args.eval_strategy != "no") and not has_eval_rows:
        raise UsageError("--eval_strategy and --eval_on_start need an `eval_dataset`.")
    if args.save_strategy == "best" and args.metric_for_best_model is None:
        raise UsageError("--save_strategy best needs --metric_for_best_model, such as accuracy.")
    for name in {"offload", "every_n_layers"} & (args.gradient_checkpointing_kwargs or {}).keys():
        raise UsageError(f"--gradient_checkpointing_kwargs cannot set {name}: TRL fails on it after sampling.")


def _check_optimizer(args: trl.GRPOConfig, options: PromptOptions, uses_peft: bool) -> None:
    engine, optimizer = Engine.of(args), f"--optim {args.optim.value}"
    if args.optim.endswith("bit"):
        require("torchao" if "torch" in args.optim else "bitsandbytes", optimizer)
        if engine.fsdp:
            raise UsageError(f"{optimizer} cannot step FSDP's shards. Use --pure_bf16, DDP or DeepSpeed.")
    obstacles = {
        "DeepSpeed keeps fp32 master weights": engine.zero_stage is not None,
        "an adapter is small, and stays in fp32": uses_peft,
        "--fp16 is another precision": args.fp16,
        f"it brings its own AdamW, in place of {optimizer}": args.optim not in ("adamw_torch", "adamw_torch_fused"),
    }
    for obstacle in (obstacle for obstacle, applies in obstacles.items() if applies and options.pure_bf16):
        raise UsageError(f"--pure_bf16 cannot be honoured: {obstacle}.")


def refuse_multi_turn(trl_arguments: dict[str, Any]) -> None:
    for name in ("tools", "environment_factory", "rollout_func"):
        if trl_arguments.get(name):
            raise UsageError(
                f"`{name}` cannot be honoured: a group's completions must be sampled here, as single turns that "
                "continue one prompt. Use trl.GRPOTrainer for it."
            )


def check_enough_rows(args: trl.GRPOConfig, usable_rows: int, skipped_rows: int) -> None:
    completions_per_step = args.per_device_train_batch_size * args.world_size * args.gradient_accumulation_steps
    needed = max(args.generation_batch_size, completions_per_step // args.num_iterations) // args.num_generations
    if usable_rows < needed:
        skipped = f" ({skipped_rows} more are skipped)" if skipped_rows else ""
        raise UsageError(
            f"The dataset has {usable_rows} usable rows{skipped}, and one step needs {needed}. Add rows, or lower "
            "--per_device_train_batch_size, --gradient_accumulation_steps or the number of processes."
        )


def require(package: str, flag: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UsageError(f"{flag} needs the {package} package, which is not installed: pip install {package}")
