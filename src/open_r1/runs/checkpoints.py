"""Checkpoint folders: publishing one whole or not at all, and finding one that is complete."""

import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from open_r1.data.textfiles import read_mapping
from open_r1.errors import UsageError
from open_r1.runs.folder import FORMAT_VERSION, settings_of, write_json

logger = logging.getLogger(__name__)

MANIFEST = "checkpoint.json"
DRAFTS = ".saving"  # inside the run folder, so that publishing is a rename


def publish(draft: Path, run_folder: Path, about: Mapping[str, Any]) -> Path:
    """List the draft's files, flush them to disk and move it into the run folder."""
    files = sorted(file for file in draft.rglob("*") if file.is_file() and file.suffix != ".md")
    sizes = {file.relative_to(draft).as_posix(): file.stat().st_size for file in files}
    write_json(draft / MANIFEST, {"format_version": FORMAT_VERSION, **about, "files": sizes})
    for file in (*files, draft / MANIFEST):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    folder = run_folder / draft.name
    if folder.exists():  # this step was saved before, perhaps without its optimizer
        folder.rename(draft.with_name("replaced"))
    draft.rename(folder)
    shutil.rmtree(draft.parent)
    return folder


def remove_old(newest: Path, limit: int | None, best: str | None) -> None:
    """Keep `limit` checkpoints up to `newest`. It and the best are always among them."""
    earlier = [folder for folder in _by_step(newest.parent) if _step(folder) < _step(newest)]
    removable = [folder for folder in earlier if best is None or folder.resolve() != Path(best).resolve()]
    for folder in removable[: max(len(earlier) + 1 - limit, 0)] if limit and limit > 0 else ():
        shutil.rmtree(folder)


def set_later_ones_aside(resumed: Path, run_folder: Path) -> None:
    """Move the checkpoints after `resumed` to abandoned/, so that none of them is taken for the newest."""
    by_path = {folder.resolve(): folder for folder in _by_step(run_folder)}
    if resumed.resolve() in by_path and (later := [f for f in by_path.values() if _step(f) > _step(resumed.resolve())]):
        (run_folder / "abandoned").mkdir(exist_ok=True)
        aside = tempfile.mkdtemp(prefix=f"after-step-{_step(resumed.resolve())}-", dir=run_folder / "abandoned")
        for folder in later:
            folder.rename(Path(aside, folder.name))
        logger.warning(f"Moved {', '.join(folder.name for folder in later)} to {aside}.")


def manifest(folder: str | Path) -> dict[str, Any]:
    """What a checkpoint says about itself. Empty for one that another trainer wrote."""
    path = Path(folder, MANIFEST)
    return settings_of(read_mapping(path), path) if path.is_file() else {}


def checkpoint_to_resume(given: object, output_dir: str) -> str | None:
    """The folder that `--resume_from_checkpoint` means. `auto` is `true`, or a fresh start if there is none."""
    word = str(given).lower()
    if word in ("none", "false"):
        return None
    if word in ("true", "auto"):
        checkpoint = _newest_complete(Path(output_dir))
        if checkpoint is None and word == "auto":
            return None
        if checkpoint is None:
            raise UsageError(f"--resume_from_checkpoint true: {output_dir} holds no complete checkpoint-N folder.")
    elif damage := _damage(checkpoint := Path(str(given))):
        raise UsageError(f"--resume_from_checkpoint: {checkpoint} is not a complete checkpoint: {damage}.")
    if not any(any(checkpoint.glob(pattern)) for pattern in ("optimizer*", "global_step*")):
        raise UsageError(
            f"--resume_from_checkpoint: {checkpoint} holds weights only (--save_only_model), so its run cannot "
            "continue. To start a new run from those weights, pass it as --model_name_or_path."
        )
    return str(checkpoint)


def _newest_complete(run_folder: Path) -> Path | None:
    for folder in reversed(_by_step(run_folder)):
        damage = _damage(folder) or (None if (folder / MANIFEST).exists() else f"it has no {MANIFEST}")
        if damage is None:
            return folder
        logger.warning(f"Passing over {folder}, which is not complete: {damage}.")
    return None


def _damage(folder: Path) -> str | None:
    if not (folder / "trainer_state.json").is_file():
        return "it has no trainer_state.json"
    try:
        sizes = json.loads((folder / MANIFEST).read_bytes())["files"] if (folder / MANIFEST).exists() else {}
    except ValueError:
        return f"its {MANIFEST} is cut off"
    for name, size in sizes.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        # People do edit a checkpoint's configs, and a cut-off one does not parse.
        if (folder / name).stat().st_size != size and not (name.endswith(".json") and _parses(folder / name)):
            return f"{name} has {(folder / name).stat().st_size:,} bytes, not {size:,}"
    return None


def _parses(file: Path) -> bool:
    try:
        json.loads(file.read_bytes())
    except ValueError:
        return False
    return True


def _by_step(run_folder: Path) -> list[Path]:
    return sorted((f for f in run_folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", f.name)), key=_step)


def _step(folder: Path) -> int:
    return int(folder.name.rpartition("-")[2])
