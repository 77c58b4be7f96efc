"""Which settings changed when a run was resumed."""

import logging
from collections.abc import Sequence
from typing import Any

from open_r1.runs.privacy import hidden
from open_r1.utils.files import Record, as_recorded

logger = logging.getLogger(__name__)

_OF_ONE_LAUNCH = ("output_dir", "resume_from_checkpoint", "overwrite_output_dir", "local_rank")


def changed_settings(then: Record, now: Record) -> dict[str, Record]:
    """Each setting that both have and that differs, as `{"was": …, "now": …}`. Those of `then` may be hidden."""
    return {
        name: {"was": then[name], "now": value}
        for name, value in as_recorded(now).items()
        if hidden(then.get(name, value), name) != hidden(value, name) and name not in _OF_ONE_LAUNCH
    }


def settings_at(step: int, latest: Record, changes: Sequence[Record]) -> dict[str, Any]:
    """The settings that trained `step`, from the latest ones and the changes that led to them."""
    settings = dict(latest)
    for change in reversed([change for change in changes if change["step"] >= step]):
        settings |= {name: values["was"] for name, values in change["settings"].items() if name in latest}
    return settings


def warn_of_unused_changes(step: int, changed: Record) -> None:
    if changed:
        logger.warning(f"The run has finished at step {step}, so these change nothing: {describe_changes(changed)}.")


def describe_changes(changed: Record) -> str:
    return ", ".join(f"{name} {values['was']} → {values['now']}" for name, values in changed.items())
