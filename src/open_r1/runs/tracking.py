"""Weights & Biases: continuing a run there, and the table of completions."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from open_r1.data.chats import as_parts
from open_r1.runs.privacy import command_line_without_secrets
from open_r1.utils.errors import first_line
from open_r1.utils.files import Record

logger = logging.getLogger(__name__)


def start_wandb(args: Any, earlier: Record | None) -> Record:
    """Start a run, or continue the `earlier` one, unless the caller has one going. Returns what finds it again."""
    import wandb

    if wandb.run is None:
        options = {"project": os.environ.get("WANDB_PROJECT", "huggingface"), "name": args.run_name}
        with command_line_without_secrets():
            if earlier and "WANDB_RUN_ID" not in os.environ and earlier["project"] == options["project"]:
                _continue(earlier, options)
            if wandb.run is None:
                wandb.init(**options)
    run: Any = wandb.run
    return {"id": run.id, "project": run.project, "entity": run.entity}


def _continue(earlier: Record, options: Mapping[str, Any]) -> None:
    """Resume the run if it still exists. With `resume="allow"`, wandb retries a deleted run's id until it times out."""
    import wandb

    try:
        wandb.init(**options, id=earlier["id"], entity=earlier["entity"] or None, resume="must")
    except wandb.errors.UsageError as error:
        logger.warning(f"Starting a new wandb run, since {earlier['id']} cannot be continued: {first_line(error)}")


def log_completions(logs: Mapping[str, Any], step: int, unique_prompts: bool) -> None:
    """Log TRL's `_logs` as a table. Unlike TRL's own, it has chats as text and uploads a group's images once."""
    import wandb

    columns = {
        "step": [step] * len(logs["prompt"]),
        "prompt": list(map(_as_text, logs["prompt"])),
        "completion": list(map(_as_text, logs["completion"])),
        **logs["rewards"],
        **logs["extra"],
        "advantage": logs["advantages"],
    }
    if any(logs["images"]):
        shown = {id(image): image for images in logs["images"] for image in images}  # a group shares them
        shown = {key: wandb.Image(image) for key, image in shown.items()}
        columns["image"] = [[shown[id(image)] for image in images] for images in logs["images"]]
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    if unique_prompts:
        rows = list({row[1]: row for row in reversed(rows)}.values())[::-1]
    if wandb.run is not None:
        wandb.log({"completions": wandb.Table(list(columns), rows, allow_mixed_types=True)})


def _as_text(chat: Any) -> str:
    if isinstance(chat, str):
        return chat
    turns = ["".join(part.get("text") or f"<{part['type']}>" for part in as_parts(t["content"])) for t in chat]
    if len(turns) == 1:
        return turns[0]
    return "\n".join(f"{turn['role']}: {text}" for turn, text in zip(chat, turns, strict=True))
