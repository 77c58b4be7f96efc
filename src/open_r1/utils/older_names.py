"""Settings under the names that older releases of TRL and transformers, R1-V and VLM-R1 gave them."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from open_r1.utils.errors import UsageError

logger = logging.getLogger(__name__)

RENAMED = {
    "torch_dtype": "dtype",
    "max_seq_length": "max_length",
    "warmup_ratio": "warmup_steps",  # which is a ratio below 1
    "freeze_vision_modules": "freeze_vision",
    "evaluation_strategy": "eval_strategy",
    "no_cuda": "use_cpu",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "push_to_hub_model_id": "hub_model_id",
    "vllm_max_model_len": "vllm_max_model_length",
    "dataset_configs": "dataset_config",
}


def renamed_flags(argv: Sequence[str], known: Collection[str]) -> list[str]:
    """Give a command line's flags today's names. `known` are the settings that the command has."""
    words, renamed = list(argv), []
    while words:
        flag, equals, value = (word := words.pop(0)).partition("=")
        old = flag.removeprefix("--").replace("-", "_")
        if not flag.startswith("--") or RENAMED.get(old) not in known or old in known:
            renamed.append(word)
        elif not equals and (not words or words[0].startswith("--")):
            renamed.append(f"--{RENAMED[old]}")
        elif (value := _value_today(old, value if equals else words.pop(0))) is not None:
            renamed.append(f"--{RENAMED[old]}={value}")
    return renamed


def renamed_settings(settings: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Give a config's settings today's names. Where it sets both, today's wins."""
    old_names = [name for name in settings if RENAMED.get(name) in known and name not in known]
    renamed = {name: value for name, value in settings.items() if name not in old_names}
    for old in old_names:
        if not renamed.get(RENAMED[old]):
            renamed[RENAMED[old]] = _value_today(old, settings[old])
        elif settings[old] and settings[old] != renamed[RENAMED[old]]:
            logger.warning(f"{old} is now {RENAMED[old]}, and the config sets both. Taking {RENAMED[old]}.")
    return renamed


def _value_today(old: str, value: Any) -> Any:
    if old == "warmup_ratio" and _is_at_least_one(value):
        raise UsageError(f"warmup_ratio is {value}, and must be below 1.")
    if old != "dataset_configs":
        return value
    subsets = [name for name in (value if isinstance(value, list) else [value]) if name not in ("all", "default")]
    if len(subsets) > 1:
        raise UsageError("dataset_configs names several subsets. Give each an entry in a data_config YAML.")
    return subsets[0] if subsets else None


def _is_at_least_one(value: Any) -> bool:
    try:
        return float(value) >= 1
    except (TypeError, ValueError):  # the flag's own type refuses it
        return False
