"""The model at the top of a folder: publishing it whole or not at all, and knowing its files.

Its files cannot move in one rename. But no loader takes a folder without a config for a model, so the old config goes
first and the new one comes last. If a kill falls between the two, the next job in the folder finishes the move.
"""

import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from open_r1.modeling.weight_files import ADAPTER_WEIGHTS, MODEL_WEIGHTS, files_named, weight_files, weights_digest
from open_r1.runs.drafts import DRAFTS, damage, for_others, listed_files, read_manifest, seal
from open_r1.runs.privacy import revealed
from open_r1.utils.files import FORMAT_VERSION, as_recorded, read_mapping, write_json

MANIFEST = "final_model.json"
_CONFIGS = {"config.json": MODEL_WEIGHTS, "adapter_config.json": ADAPTER_WEIGHTS}
_BESIDE_WEIGHTS = re.compile(
    r"(generation|tokenizer|(video_)?(pre)?processor)_config\.json|(tokenizer|prompt_settings|reward_model)\.json"
    r"|chat_template\.jinja|training_args\.bin"
)
_SEALED = "sealed-model"


def new_draft(folder: Path) -> Path:
    return folder / DRAFTS / "model"


def publish(draft: Path, about: Mapping[str, Any]) -> None:
    """Put the model in `new_draft(folder)` in the place of the folder's. Its manifest may be handed on with it."""
    folder = draft.parent.parent
    if "step" not in read_manifest(folder / MANIFEST) and weights_digest(folder) == weights_digest(draft):
        for file in weight_files(draft):
            if (folder / file.name).exists():  # version 1's scores are matched to their weights by time
                shutil.copystat(folder / file.name, file)
    seal(draft / MANIFEST, for_others(as_recorded(about)))
    draft.rename(draft.with_name(_SEALED))
    finish_publishing(folder)
    shutil.rmtree(draft.parent)


def finish_publishing(folder: Path) -> None:
    sealed = folder / DRAFTS / _SEALED
    if (sealed / MANIFEST).exists():  # nothing has moved yet
        for config, weights in _CONFIGS.items():
            if (sealed / config).exists():
                for file in (folder / config, *files_named(folder, weights)):
                    file.unlink(missing_ok=True)
    for path in sorted(sealed.glob("*"), key=lambda path: (path.name != MANIFEST, path.name in _CONFIGS)):
        if path.is_dir():  # a further adapter, or DeepSpeed's shards
            shutil.copytree(path, folder / path.name, copy_function=shutil.move, dirs_exist_ok=True)
        else:
            path.replace(folder / path.name)


def adopt(files: Sequence[Path], about: Mapping[str, Any]) -> None:
    """Write a manifest for a model that was saved without one."""
    sizes = {file.name: file.stat().st_size for file in files if file.name != MANIFEST}
    write_json(files[0].with_name(MANIFEST), {"format_version": FORMAT_VERSION, **about, "files": sizes})


def manifest(folder: Path) -> dict[str, Any]:
    """What the folder's model says about itself. Empty unless it is whole."""
    return {} if damage(folder / MANIFEST) else read_manifest(folder / MANIFEST)


def manifest_in_full(folder: Path) -> dict[str, Any]:
    """Read the manifest, with the paths and texts that it hides taken from the run.json beside it."""
    saved, run = manifest(folder), folder / "run.json"
    return revealed(saved, read_mapping(run)) if saved and run.is_file() and run.stat().st_size else saved


def listed(folder: Path) -> list[Path]:
    """The files that the manifest lists, in the order in which to take them away: the config first, itself last."""
    if (names := listed_files(folder / MANIFEST)) is None:
        return []
    files = [file for name in names if (file := folder / name).is_file() and _is_inside(file, folder)]
    return [*sorted(files, key=lambda file: file.name not in _CONFIGS), folder / MANIFEST]


def by_usual_names(folder: Path) -> list[Path]:
    """The files of a model that has no manifest, its config first. Without weights there is no model."""
    weights = weight_files(folder)
    configs = [folder / name for name in _CONFIGS if (folder / name).is_file()]
    return [*configs, *files_named(folder, _BESIDE_WEIGHTS), *weights] if weights else []


def _is_inside(file: Path, folder: Path) -> bool:
    """A manifest may be a stranger's, and must not get other files removed."""
    return file.parent.resolve().is_relative_to(folder.resolve())
