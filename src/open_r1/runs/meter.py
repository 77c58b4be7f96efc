"""Where a step's time and memory go."""

import resource
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers import TrainerCallback

from open_r1.modeling.prompt import Group
from open_r1.processes import Processes
from open_r1.runs.flops import FlopCounter

PHASES = ("loading", "sampling", "rewards", "reference")  # the rest of a step is the update


class StepMeter(TrainerCallback):
    def __init__(
        self,
        device: torch.device,
        processes: Processes,
        report: Callable[[str, float], None],
        flop_counter: FlopCounter | None,
        peak_tflops: float | None,
    ) -> None:
        self.phase_name = "update"  # stays as it was after an error, for the advice on memory
        self._device = device
        self._processes = processes
        self._report = report
        self._flop_counter = flop_counter if peak_tflops else None
        self._peak_flops = (peak_tflops or 0) * 1e12
        self._began = 0.0
        self._sums: Counter[str] = Counter()
        self._seconds: dict[str, float] = dict.fromkeys(PHASES, 0.0)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.phase_name, began = name, self._now()
        yield
        self._seconds[name] += self._now() - began
        self.phase_name = "update"

    def count(self, groups: Sequence[Group], is_shared: bool, backward: bool = False) -> None:
        """Add one pass over the groups."""
        for group in groups:
            prompt, size = len(group.prompt), len(group.completions)
            self._sums["prompt tokens asked for"] += prompt * size
            self._sums["prompt tokens computed"] += prompt if is_shared else prompt * size
            if backward:
                self._sums["tokens"] += prompt * size + sum(map(len, group.completions))
            if self.phase_name == "sampling":
                self._sums["sampled tokens"] += sum(map(len, group.completions))
            if self._flop_counter is not None:
                parts = [group] if is_shared else [Group(group.prompt, [own]) for own in group.completions]
                self._sums["flops"] += sum(self._flop_counter.flops(part, backward) for part in parts)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._sums, self._seconds = Counter(), dict.fromkeys(PHASES, 0.0)
        if self._device.type != "cpu":
            torch.accelerator.reset_peak_memory_stats()
        self._began = self._now()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        step = self._now() - self._began
        mine = self._seconds | {"update": step - sum(self._seconds.values()), "step": step}
        all_seconds, all_sums, peaks = zip(*self._processes.gather((mine, self._sums, self._peak_bytes())), strict=True)
        seconds = {name: sum(own[name] for own in all_seconds) / len(all_seconds) for name in mine}
        sums: Counter[str] = sum(all_sums, Counter())
        for name, value in seconds.items():
            self._report(f"seconds/{name}", value)
        self._report("tokens_per_second", sums["tokens"] / seconds["step"])
        if sums["sampled tokens"]:
            self._report("sampled_tokens_per_second", sums["sampled tokens"] / seconds["sampling"])
        self._report("peak_memory_gb", max(peaks) / 1e9)
        self._report("prompt_work_saved", 1 - sums["prompt tokens computed"] / sums["prompt tokens asked for"])
        if self._flop_counter is not None:
            self._report("mfu", sums["flops"] / seconds["step"] / self._peak_flops / self._processes.count)

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def _peak_bytes(self) -> int:
        if self._device.type != "cpu":
            return torch.accelerator.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
