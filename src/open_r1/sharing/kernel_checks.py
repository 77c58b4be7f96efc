"""Trusting a GPU kernel only once it has agreed with its plain twin."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from open_r1.utils.processes import rank_logger

Case = TypeVar("Case", bound=Hashable)


def passes_check(case: Case, verdicts: dict[Case, bool], fault_of: Callable[[Case], str | None], warning: str) -> bool:
    """Check each case once. A kernel's first fault is logged, in the place of the `{}` in `warning`."""
    if case not in verdicts:
        if (fault := fault_of(case)) and all(verdicts.values()):
            rank_logger.warning(warning.format(fault))
        verdicts[case] = fault is None
    return verdicts[case]


@contextmanager
def outside_any_pass() -> Iterator[None]:
    """Turn gradients on, and autocast and saved-tensor hooks off, for a check that may run inside any pass."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cuda", enabled=False),
        torch.autocast("cpu", enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield
