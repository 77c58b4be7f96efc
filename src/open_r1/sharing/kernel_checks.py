"""Trusting a GPU kernel only once it has agreed with its plain twin."""

import logging
from collections.abc import Callable, Hashable
from typing import TypeVar

logger = logging.getLogger(__name__)

Case = TypeVar("Case", bound=Hashable)


def passes_check(case: Case, verdicts: dict[Case, bool], fault_of: Callable[[Case], str | None], warning: str) -> bool:
    """Check each case once. A kernel's first fault is logged, in the place of the `{}` in `warning`."""
    if case not in verdicts:
        if (fault := fault_of(case)) and all(verdicts.values()):
            logger.warning(warning.format(fault))
        verdicts[case] = fault is None
    return verdicts[case]
