"""Whether a run may start where it was told to: in that folder, and from that checkpoint.

A setting that differs from the checkpoint's is refused here, or else it applies from the next step on.
"""

import hashlib
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from open_r1.data.options import DataOptions
from open_r1.dataset.checking import CheckedRows
from open_r1.distributed.backend import Backend
from open_r1.runs import final_model
from open_r1.runs.folder import RunFolder
from open_r1.runs.options import data_seed
from open_r1.runs.recorder import Resumption
from open_r1.utils.errors import UsageError
from open_r1.utils.files import Record, as_recorded, make_output_dir, read_mapping

logger = logging.getLogger(__name__)

ROWS = "the rows' content"
_NEW_RUN = "To start a new run from its weights, pass it as --model_name_or_path."
_NEW_EPOCH = "Rows would be repeated or missed. To go on from the start of the epoch, add --ignore_data_skip."
_ADAPTER_FLAGS = {
    "peft_type": "the adapter's kind",
    "r": "--lora_r",
    "lora_alpha": "--lora_alpha",
    "target_modules": "--lora_target_modules",
    "target_parameters": "--lora_target_parameters",
    "modules_to_save": "--lora_modules_to_save",
    "use_rslora": "--use_rslora",
    "use_dora": "--use_dora",
    **{name: f"the adapter's {name}" for name in ("rank_pattern", "alpha_pattern", "bias", "layers_to_transform")},
}
_SCHEDULE = ("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps")
_SCHEDULES_WITH_STATE = ("reduce_lr_on_plateau", "greedy")
# Beside transformers' own settings and those that find the data, these change neither rollouts nor their scores.
_APART_FROM_ROLLOUTS = re.compile(
    r"model_name_or_path|eval_dataset_name|dataset_\w+|log_\w+|num_completions_to_print|peak_tflops|reward_timeout"
    r"|max_tokens_per_pass|logit_computation_mini_batch_size|reuse_prefill|offload_ref_model|vision_cache_gb"
    r"|max_running_completions|speculation|tool_concurrency|eval_temperature|eval_top_p|max_stale_ratio"
    r"|offload_teacher|teacher_model_name_or_path|vllm_importance_sampling_\w+"
)


def replaces_a_run(args: Any, models: Mapping[str, Sequence[str]], checkpoint: str | None, overwrite: bool) -> bool:
    """Whether `output_dir` must be cleared first. Another run in it is refused unless `overwrite` allows that."""
    make_output_dir(args.output_dir)
    folder = RunFolder(args.output_dir)
    if checkpoint is not None and folder.has_checkpoint(Path(checkpoint)):
        return False
    starts_again = str(args.resume_from_checkpoint).lower() == "auto" and not folder.holds_weights()
    holds_another = folder.holds_a_run() and not starts_again
    if holds_another and not overwrite:
        raise UsageError(
            f"--output_dir {args.output_dir} already holds a run. Choose another folder, continue it with "
            "--resume_from_checkpoint true, or replace it with --overwrite_output_dir."
        )
    for flag, names in models.items():
        for model in map(Path, names):
            if holds_another and folder.holds(model):
                raise UsageError(f"--overwrite_output_dir would delete {flag} {model}. Choose another folder.")
    return holds_another or folder.run.exists()


def finished_run(args: Any) -> Record:
    """Under `--resume_from_checkpoint auto`, the final model's manifest if it has had all its steps. Else empty."""
    if str(args.resume_from_checkpoint).lower() != "auto":
        return {}
    saved = final_model.manifest_in_full(Path(args.output_dir))
    if "step" not in saved:
        return {}
    if args.max_steps > 0:
        return saved if saved["step"] >= args.max_steps else {}
    then = saved["settings"]
    has_same_length = then["max_steps"] <= 0 and then["num_train_epochs"] == args.num_train_epochs
    return saved if has_same_length and saved["step"] >= saved["steps"] > 0 else {}


def outdates_best_score(resumption: Resumption, best_step: int | None, datasets: Sequence[CheckedRows]) -> bool:
    """Whether the resumed run's best score is of another metric, or of other files than it validates on now."""
    if resumption.changed.keys() & {"metric_for_best_model", "greater_is_better"}:
        return True
    file = RunFolder(resumption.checkpoint.parent).validation / f"step-{best_step}" / "results.json"
    if len(datasets) != 2 or not file.is_file():
        return False
    then = [Path(name).name for name in read_mapping(file).get("sources", ())]
    if is_other := bool(then) and then != [Path(source.name).name for source in datasets[1].examples.sources]:
        logger.warning(f"The best score so far was measured on {', '.join(then)}. The search for one starts anew.")
    return is_other


def describe_layout(
    args: Any, command: str, rows: CheckedRows, uses_peft: bool, order: Mapping[str, Any]
) -> dict[str, Any]:
    """What must stay the same for a checkpoint to be continued."""
    backend = Backend.of(args)
    return {
        "processes": backend.processes,
        "state": {
            "the trainer": command,
            "the engine": "DDP or one process"
            if backend.is_plain
            else f"{backend.name} on {backend.processes} processes",
            "--use_peft": uses_peft,
            "--optim": "pure_bf16" if getattr(args, "pure_bf16", False) else args.optim.value.removesuffix("_fused"),
        },
        "order": {
            "the usable rows": f"{len(rows.usable)} ({hashlib.sha256(str(rows.usable).encode()).hexdigest()[:8]})",
            **({ROWS: rows.digest} if rows.digest else {}),
            **order,
            "--data_seed": data_seed(args) if args.shuffle_dataset else None,
        },
    }


def check_layout(checkpoint: Path, layout: dict[str, Any], ignore_data_skip: bool, saved: Record) -> None:
    """Refuse a checkpoint whose manifest, `saved`, has another state or another order of rows."""
    for part in ("state",) if ignore_data_skip else ("state", "order"):
        for name, then in saved.get(part, {}).items():
            if (now := layout[part].get(name, then)) != then:
                raise _refusal(checkpoint, name, then, now, _NEW_RUN if part == "state" else _NEW_EPOCH)


def check_settings(checkpoint: Path, then: Record, changed: Mapping[str, Record], args: Any) -> None:
    """Refuse the changes that the checkpoint's state would override, or would no longer fit."""
    fixed = ["freeze_vision", "optim_args", "optim_target_modules"]
    deepspeed = args.deepspeed_plugin.deepspeed_config if args.deepspeed_plugin else {}
    fixed += ["bf16", "fp16"] if deepspeed else []
    schedules = then.get("lr_scheduler_type"), args.lr_scheduler_type
    if "scheduler" in deepspeed or any(schedule in _SCHEDULES_WITH_STATE for schedule in schedules):
        fixed += _SCHEDULE
    if then.get("use_adaptive_entropy") and "use_adaptive_entropy" not in changed:
        fixed.append("entropy_coef")
    for name in fixed:
        if name in changed:
            raise _refusal(checkpoint, f"--{name}", changed[name]["was"], changed[name]["now"], _NEW_RUN)


def changes_rollouts(changed: Mapping[str, Record]) -> bool:
    """Whether rollouts that were sampled and scored before these changes are no longer this run's."""
    apart = {option.name for option in fields(TrainingArguments)}
    apart |= {option.name for option in fields(DataOptions)} - {"question_template", "system_prompt", "tasks"}
    return any(name not in apart and not _APART_FROM_ROLLOUTS.fullmatch(name) for name in changed)


def describe_adapter(config: Record) -> dict[str, Any]:
    """The fields of an adapter's config that say what its weights mean."""
    given = {name: config.get(name) or None for name in _ADAPTER_FLAGS}
    return as_recorded({name: sorted(it) if isinstance(it, set | list | tuple) else it for name, it in given.items()})


def check_adapter(checkpoint: Path, given_then: Record | None, now: Record, may_be_rewritten: bool) -> None:
    """Compare with the config as it was given, and as peft saved it, which may spell its targets otherwise.

    Version 1 has only the second. Its targets are then left unchecked where they `may_be_rewritten`.
    """
    if not (file := checkpoint / "adapter_config.json").is_file():
        return
    saved = describe_adapter(read_mapping(file))
    for name, flag in _ADAPTER_FLAGS.items():
        is_unknown = given_then is None and may_be_rewritten and name.startswith("target_")
        if not is_unknown and now[name] not in (saved[name], (given_then or saved)[name]):
            advice = "To train another adapter, fold this one in with open-r1 merge, and start a new run from that."
            raise _refusal(checkpoint, flag, (given_then or saved)[name], now[name], advice)


def _refusal(checkpoint: Path, name: str, then: Any, now: Any, advice: str) -> UsageError:
    return UsageError(f"{checkpoint} cannot be resumed: {name} was {then}, and is now {now}. {advice}")
