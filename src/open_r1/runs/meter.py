"""Where a step's time and memory go."""

import resource
import sys
import time
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from open_r1.modeling.prompt import Group, Prompt
from open_r1.runs.flops import FlopCounter
from open_r1.utils.patching import replaced
from open_r1.utils.processes import Processes


class StepMeter(TrainerCallback):
    def __init__(
        self,
        device: torch.device,
        processes: Processes,
        report: Callable[[str, float], None],
        flop_counter: FlopCounter | None,
        peak_tflops: float | None,
        phases: Sequence[str],
        waited_for_environment: Callable[[], float] | None = None,  # in all, in seconds
    ) -> None:
        """Time a step's `phases`. The rest of it, apart from the waits for others, is the update."""
        self.phase_name = "update"  # stays as it was after an error, for the advice on memory
        self._device = device
        self._processes = processes
        self._report = report
        self._flop_counter = flop_counter if peak_tflops else None
        self._peak_flops = (peak_tflops or 0) * 1e12
        self._began: float | None = None
        self._waited_for_environment = waited_for_environment
        self._waited_before: dict[str, float] = {}
        self._sums: Counter[str] = Counter()
        self._seconds: dict[str, float] = dict.fromkeys(phases, 0.0)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.phase_name, began = name, self._now()
        yield
        self._seconds[name] += self._now() - began
        self.phase_name = "update"

    def counting_for(self, other_model: FlopCounter | None) -> AbstractContextManager[None]:
        """Count the passes inside as those of a model with other shapes."""
        return replaced(self, _flop_counter=self._flop_counter and other_model)

    def ask(self, groups: Sequence[Group], backward: bool = False, is_timed: bool = True) -> None:
        """Add what one pass over the groups would cost if nothing were shared or skipped.

        Groups that were partly sampled in other steps are not `is_timed`, and give no rate of sampling.
        """
        for group in groups:
            prompt_tokens = len(group.prompt) * len(group.completions)
            completion_tokens = sum(map(len, group.completions))
            self._sums["prompt tokens asked for"] += prompt_tokens
            self._sums["tokens"] += prompt_tokens + completion_tokens if backward else 0
            self._sums["sampled tokens"] += completion_tokens if is_timed and self.phase_name == "sampling" else 0

    def count(
        self,
        groups: Sequence[Group],
        is_shared: bool,
        backward: bool = False,
        prefilled: Container[Prompt] = (),
        has_logits: bool = True,
    ) -> None:
        """Add what a pass did compute."""
        for group in groups:
            if group.prompt not in prefilled:
                for _ in range(1 if is_shared else len(group.completions)):
                    self.count_prompt(group.prompt, forward=True, backward=backward)
            if self._flop_counter is not None:
                computed = group.distinct() if is_shared and self.phase_name != "sampling" else group
                self._sums["flops"] += self._flop_counter.completion_flops(computed, backward, has_logits)

    def count_prompt(self, prompt: Prompt, forward: bool = False, backward: bool = False) -> None:
        self._sums["prompt tokens computed"] += len(prompt) if forward else 0
        if self._flop_counter is not None:
            both, first = (self._flop_counter.prompt_flops(prompt, with_backward) for with_backward in (True, False))
            self._sums["flops"] += (first if forward else 0) + (both - first if backward else 0)

    def count_images(self, prompt: Prompt) -> None:
        if self._flop_counter is not None:
            self._sums["flops"] += self._flop_counter.vision_flops(prompt, backward=False)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._began = None

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        if self._began is not None:  # a trainer that loads its rows ahead of the step has started the clock
            return
        self._sums, self._seconds = Counter(), dict.fromkeys(self._seconds, 0.0)
        if self._device.type != "cpu":
            torch.accelerator.reset_peak_memory_stats()
        self._began, self._waited_before = self._now(), self._waited()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        worked, self._began = self._now() - (self._began or 0.0), None
        waited = {name: total - self._waited_before[name] for name, total in self._waited().items()}
        mine = self._seconds | {"update": worked - sum(self._seconds.values())}
        mine |= waited | {"step": worked + sum(waited.values())}
        all_seconds, all_sums, peaks = zip(
            *self._processes.gather((mine, self._sums, peak_bytes(self._device))), strict=True
        )
        seconds = {name: sum(rank[name] for rank in all_seconds) / len(all_seconds) for name in mine}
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

    def _waited(self) -> dict[str, float]:
        waited = {"waiting": Processes.seconds_waited}
        return waited | ({"environment": self._waited_for_environment()} if self._waited_for_environment else {})

    def _now(self) -> float:
        """The time on a clock that stands still while this process waits for the others, or for its environment."""
        if self._device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - sum(self._waited().values())


def peak_bytes(device: torch.device) -> int:
    """What a GPU allocated since its peak was reset or, on a CPU, the most that the process has held."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated()
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # There, `getrusage` starts from the peak of the process that launched this one.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
