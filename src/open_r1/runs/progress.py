"""The progress bar and one short line for each logged step, both on standard error."""

import sys
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm
from transformers import ProgressCallback, TrainerState

_SHOWN = {
    "accuracy": "accuracy",
    "mean_token_accuracy": "token accuracy",
    "rewards/accuracies": "pairs ranked right",
    "reward": "reward",
    "frac_reward_zero_std": "groups with no signal",
    "completions/mean_length": "length",
    "kl": "kl",
    "divergence": "divergence",
    "loss": "loss",
    "value_loss": "value loss",
    "grad_norm": "grad norm",
    "seconds/step": "seconds",
}


class Progress(ProgressCallback):
    def on_log(
        self, args: Any, state: TrainerState, control: Any, logs: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        logs = logs or {}
        for prefix, title in (("", "step"), ("eval_", "validation at step")):
            shown = [
                f"{label} {logs[prefix + key]:.3g}"
                for key, label in _SHOWN.items()
                if logs.get(prefix + key) is not None
            ]
            if shown and (prefix or "loss" in logs) and state.is_world_process_zero:
                tqdm.write(f"{title} {state.global_step}: {', '.join(shown)}", file=sys.stderr)


class ProgressLines(Progress):
    """The lines without the bar, for `--disable_tqdm`."""

    def _no_bar(self, *args: Any, **kwargs: Any) -> None:
        pass

    on_train_begin = on_step_end = on_prediction_step = on_train_end = _no_bar
