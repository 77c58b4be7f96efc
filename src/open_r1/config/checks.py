"""Refusing what cannot work, by name, before any weights load. TRL finds some of these only at the first step."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from accelerate import ParallelismConfig
from accelerate.utils import is_peft_model
from transformers.integrations import get_available_reporting_integrations

from open_r1.distributed.backend import Backend, is_set
from open_r1.runs.model_setup import is_reentrant
from open_r1.runs.options import RolloutOptions
from open_r1.utils.errors import UsageError, suggestion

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
    obstacles = {
        "DeepSpeed keeps fp32 master weights": backend.zero_stage is not None,
        "an adapter is small, and stays in fp32": has_adapter,
        "--fp16 is another precision": args.fp16,
        f"it brings its own AdamW, in place of {optimizer}": args.optim not in ("adamw_torch", "adamw_torch_fused"),
    }
    for obstacle, applies in obstacles.items():
        if applies and options.pure_bf16:
            raise UsageError(f"--pure_bf16 cannot be honoured: {obstacle}.")


def require(package: str, flag: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UsageError(f"{flag} needs the {package} package, which is not installed: pip install {package}")


def uses_peft(model: Any, trl_arguments: Mapping[str, Any]) -> bool:
    return trl_arguments.get("peft_config") is not None or (not isinstance(model, str) and is_peft_model(model))
