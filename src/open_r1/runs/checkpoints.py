"""Checkpoint folders: publishing one whole or not at all, finding one that is complete, and removing one."""

import logging
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from open_r1.modeling.weight_files import files_named, weight_files
from open_r1.runs import card_edits
from open_r1.runs.drafts import DRAFTS, damage, files_in, listed_files, read_manifest, seal
from open_r1.runs.history import settings_at
from open_r1.utils.errors import UsageError
from open_r1.utils.files import read_mapping, settings_of

logger = logging.getLogger(__name__)

MANIFEST = "checkpoint.json"
_STATE = "trainer_state.json"
_REPLACED = "replaced"
REFERENCE_FOLDER = "reference"


def publish(draft: Path, run_folder: Path, about: Mapping[str, Any]) -> Path:
    """Seal the draft and move it into the run folder."""
    seal(draft / MANIFEST, about)
    folder = run_folder / draft.name
    if folder.exists():  # this step was saved before, or a user has put files there
        card_edits.keep_card(folder, draft)
        for name in files_in(folder).keys() - _own_files(folder).keys() - files_in(draft).keys():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(folder / name, draft / name)
        folder.rename(draft.with_name(_REPLACED))
    draft.rename(folder)
    shutil.rmtree(draft.parent)
    return folder


def finish_publishing(run_folder: Path) -> None:
    """Move a draft into the place of the checkpoint that a killed job had just moved out of it."""
    if (run_folder / DRAFTS / _REPLACED).exists():
        for draft in _by_step(run_folder / DRAFTS):
            draft.rename(run_folder / draft.name)


def remove(folder: Path) -> None:
    """Remove the files that the checkpoint lists. What a user has added stays."""
    if folder.is_symlink():  # its files were moved elsewhere on purpose
        folder.unlink()
        return
    files = _own_files(folder)
    # From the first of these on it is incomplete, and until the last it is known for the run's.
    for name in sorted(files, key=lambda name: (name != _STATE, name == MANIFEST)):
        files[name].unlink()
    for parent in sorted({parent for name in files for parent in Path(name).parents}, reverse=True):
        with suppress(OSError):  # it is not empty
            (folder / parent).rmdir()


def remove_old(newest: Path, limit: int | None, best: str | None) -> None:
    """Keep `limit` checkpoints up to `newest`. It and the best are always among them."""
    earlier = [folder for folder in of_the_run(newest.parent) if step_of(folder) < step_of(newest)]
    removable = [folder for folder in earlier if best is None or folder.resolve() != Path(best).resolve()]
    if limit and limit > 0:
        for folder in removable[: max(len(earlier) + 1 - limit, 0)]:
            remove(folder)


def of_the_run(run_folder: Path) -> list[Path]:
    """The checkpoints that have our manifest, by step."""
    return [folder for folder in _by_step(run_folder) if listed_files(folder / MANIFEST) is not None]


def after(step: int, run_folder: Path) -> list[Path]:
    """Any trainer's checkpoints of later steps, whole or not, the newest first."""
    return [
        folder
        for folder in reversed(_by_step(run_folder))
        if step_of(folder) > step
        if (folder / _STATE).exists() or weight_files(folder)
    ]


def manifest(folder: str | Path) -> dict[str, Any]:
    """What a checkpoint says about itself. Empty for one that another trainer wrote."""
    saved, run = read_manifest(Path(folder, MANIFEST)), Path(folder).resolve().with_name("run.json")
    if saved and "settings" not in saved:  # version 1 left its settings to the run's file
        content = read_mapping(run) if run.is_file() else {}
        step = read_mapping(Path(folder, _STATE))["global_step"]
        saved |= {"step": step, "settings": settings_at(step, settings_of(content, run), content.get("changes", ()))}
    return saved


def checkpoint_to_resume(given: object, output_dir: str) -> str | None:
    """Find the folder that `--resume_from_checkpoint` means. `auto` is `true`, or a fresh start if there is none."""
    word = str(given).lower()
    if word in ("none", "false"):
        return None
    if word in ("true", "auto"):
        checkpoint = _newest_complete(Path(output_dir))
        if checkpoint is None and word == "auto":
            return None
        if checkpoint is None:
            raise UsageError(f"--resume_from_checkpoint true: {output_dir} holds no complete checkpoint-N folder.")
    elif flaw := _flaw(checkpoint := Path(str(given)), may_lack_manifest=True):
        raise UsageError(f"--resume_from_checkpoint: {checkpoint} is not a complete checkpoint: {flaw}.")
    if not any(any(checkpoint.glob(pattern)) for pattern in ("optimizer*", "global_step*")):
        raise UsageError(
            f"--resume_from_checkpoint: {checkpoint} holds weights only (--save_only_model), so its run cannot "
            "continue. To start a new run from those weights, pass it as --model_name_or_path."
        )
    return str(checkpoint)


def step_of(folder: Path) -> int:
    return int(folder.name.rpartition("-")[2])


def _newest_complete(run_folder: Path) -> Path | None:
    for folder in reversed(_by_step(run_folder)):
        if (flaw := _flaw(folder, may_lack_manifest=False)) is None:
            return folder
        logger.warning(f"Passing over {folder}, which is not complete: {flaw}.")
    return None


def _flaw(folder: Path, may_lack_manifest: bool) -> str | None:
    if not (folder / _STATE).is_file():
        return f"it has no {_STATE}"
    return None if may_lack_manifest and not (folder / MANIFEST).exists() else damage(folder / MANIFEST)


def _own_files(folder: Path) -> dict[str, Path]:
    listed = listed_files(folder / MANIFEST)
    names = set() if listed is None else {*listed, MANIFEST}
    card = card_edits.read(folder)
    if names and card_edits.is_a_trainers(card) and not card_edits.is_edited(card):
        names.add(card_edits.FILE)
    return {name: file for name, file in files_in(folder).items() if name in names}


def _by_step(run_folder: Path) -> list[Path]:
    folders = files_named(run_folder, re.compile(r"checkpoint-\d+"))
    return sorted((folder for folder in folders if folder.is_dir()), key=step_of)


def holds_reference(checkpoint: Path) -> bool:
    return (checkpoint / REFERENCE_FOLDER).is_dir()
