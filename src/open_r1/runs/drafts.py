"""Drafts of checkpoints and models: written in `.saving/`, sealed with a manifest of their files, and then moved."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from open_r1.runs.privacy import hidden
from open_r1.utils.files import FORMAT_VERSION, read_mapping, settings_of, write_json

DRAFTS = ".saving"  # inside the folder, so that publishing is a rename
ABANDONED = "abandoned"


def files_in(folder: Path) -> dict[str, Path]:
    """Every file under the folder, by its name there."""
    return {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}


def seal(manifest: Path, about: Mapping[str, Any]) -> None:
    """Write a manifest of the files beside it, and flush them all to disk. Model cards are free to change."""
    files = {name: file for name, file in files_in(manifest.parent).items() if file.suffix != ".md"}
    sizes = {name: file.stat().st_size for name, file in files.items()}
    write_json(manifest, {"format_version": FORMAT_VERSION, **about, "files": sizes})
    for file in (*files.values(), manifest):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())


def for_others(about: Mapping[str, Any]) -> dict[str, Any]:
    """Return a manifest's content without the records that wait in it, and with its paths and free text hidden."""
    private = {
        key: hidden(about[key]) for key in ("settings", "changes", "origin", "inputs", "training") if key in about
    }
    return {key: value for key, value in about.items() if key != "unwritten"} | private


def read_manifest(manifest: Path) -> dict[str, Any]:
    """Read a manifest, or return an empty one if there is none."""
    if not manifest.is_file():
        return {}
    content = read_mapping(manifest)
    return settings_of(content, manifest) | {"changes": content.get("changes", [])}


def listed_files(manifest: Path) -> dict[str, int] | None:
    """The size of each file that a manifest lists, or None if it is missing or cut off."""
    try:
        return json.loads(manifest.read_bytes())["files"]
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError):
        return None


def damage(manifest: Path) -> str | None:
    """What is wrong with the files that a manifest lists, if anything."""
    if (sizes := listed_files(manifest)) is None:
        return f"its {manifest.name} is cut off" if manifest.exists() else f"it has no {manifest.name}"
    for name, size in sizes.items():
        if not (file := manifest.parent / name).is_file():
            return f"{name} is missing"
        # People do edit a model's configs, and a cut-off one does not parse.
        if file.stat().st_size != size and not (name.endswith(".json") and _parses(file)):
            return f"{name} has {file.stat().st_size:,} bytes, not {size:,}"
    return None


def abandon(folder: Path, paths: Iterable[Path], label: str) -> Path:
    """Move files and folders of `folder`, in order, to a new folder in abandoned/, which is returned."""
    moving = folder / ABANDONED / "unfinished"  # so that what a kill leaves behind joins the rest next time
    targets = {path: moving / path.relative_to(folder) for path in paths}
    if any(target.exists() for target in targets.values()):
        _renamed(moving, "interrupted")
    for path, target in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    moving.mkdir(parents=True, exist_ok=True)
    return _renamed(moving, label)


def _renamed(folder: Path, label: str) -> Path:
    return folder.rename(tempfile.mkdtemp(prefix=f"{label}-", dir=folder.parent))


def _parses(file: Path) -> bool:
    try:
        json.loads(file.read_bytes())
    except ValueError:
        return False
    return True
