"""What a run is about to do, said once at its start and kept in `run.json`."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class RunSummary:
    model: str
    model_type: str
    trainable_parameters: int
    parameters: int
    rows: int
    skipped_rows: int
    rows_left_over_per_epoch: int
    prompts_per_step: float
    completions_per_step: int
    device: str
    processes: int
    engine: str
    precision: str
    reference: str
    attention: str
    sampling: dict[str, Any]

    def record(self, steps: int) -> dict[str, Any]:
        return {"steps": steps, **asdict(self)}

    def text(self, steps: int) -> str:
        rows = f"{self.rows:,} to train on"
        if self.skipped_rows:
            rows += f"; {self.skipped_rows:,} skipped (listed in skipped_rows.jsonl)"
        if self.rows_left_over_per_epoch:
            rows += f"; {self.rows_left_over_per_epoch:,} left over at the end of each epoch, too few to fill a batch"
        lines = {
            "model": f"{self.model} ({self.model_type})",
            "parameters": f"{self.trainable_parameters:,} trainable of {self.parameters:,}",
            "rows": rows,
            "steps": f"{steps:,}, each of {self.prompts_per_step:g} prompts, {self.completions_per_step} completions",
            "device": f"{self.processes} × {self.device}, {self.engine}, {self.precision}",
            "reference": self.reference,
            "attention": self.attention,
            "sampling": ", ".join(f"{name} {value}" for name, value in self.sampling.items()),
        }
        return "\n".join(f"{name:>10}  {value}" for name, value in lines.items())
