"""What a run is about to do, said once at its start and kept in `run.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from open_r1.data.accounting import account_lines

# The share of tokens that vLLM's importance correction may drop without a warning or a finding. It is low because
# ratios average 1: the few completions above TRL's bound of 3 hold at least three times their share of the weight.
LARGEST_DROPPED_RATIO = 0.02


def largest_sampler_gap(in_fp32: bool) -> float:
    """The mean gap from the trainer's log-probs that rounding explains. Another prompt gives 0.5 or more."""
    return 1e-3 if in_fp32 else 0.05


class Batching(NamedTuple):
    prompts_per_step: float
    completions_per_step: int
    rows_left_over_per_epoch: int = 0
    updates_per_step: int = 1


@dataclass(frozen=True)
class RunSummary:
    trainer: str
    model: str
    model_type: str
    trainable_parameters: int
    parameters: int
    rows: int
    skipped_rows: int
    rows_left_over_per_epoch: int
    prompts_per_step: float
    completions_per_step: int
    updates_per_step: int
    device: str
    processes: int
    engine: str
    precision: str
    reference: str
    attention: str
    sampling: Mapping[str, Any] | None
    teacher: str | None = None
    columns: Sequence[Mapping[str, Sequence[str]]] = ()  # what becomes of each source's

    def record(self, steps: int) -> dict[str, Any]:
        return {"steps": steps, **asdict(self)}

    def text(self, steps: int) -> str:
        rows = f"{self.rows:,} to train on"
        if self.skipped_rows:
            rows += f"; {self.skipped_rows:,} skipped (listed in skipped_rows.jsonl)"
        if self.rows_left_over_per_epoch:
            rows += f"; {self.rows_left_over_per_epoch:,} left over at the end of each epoch, too few to fill a batch"
        step = f"{self.prompts_per_step:g} prompts, {self.completions_per_step} completions"
        step += f", {self.updates_per_step} updates" if self.updates_per_step > 1 else ""
        lines = {
            "model": f"{self.model} ({self.model_type})",
            "parameters": f"{self.trainable_parameters:,} trainable of {self.parameters:,}",
            "rows": rows,
            "columns": f"\n{'':12}".join(account_lines(self.columns)),
            "steps": f"{steps:,}, each of {step}",
            "device": f"{self.processes} × {self.device}, {self.engine}, {self.precision}",
            "reference": self.reference,
            "teacher": self.teacher,
            "attention": self.attention,
            "sampling": ", ".join(f"{name} {value}" for name, value in (self.sampling or {}).items()),
        }
        return "\n".join(f"{name:>10}  {value}" for name, value in lines.items() if value)
