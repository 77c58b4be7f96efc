"""The model folder that a colocated engine reads.

Its path is part of the key of vLLM's compile cache, so a new path would mean a new compilation at every start.
"""

import copy
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from open_r1.utils.processes import rank_logger


def write_model_folder(folder: Path, config: PreTrainedConfig, processor: Any, weight_files: Sequence[Path]) -> None:
    """Save the config and the processor, and link to the weights."""
    config = copy.deepcopy(config)
    if not weight_files:  # they will arrive dequantized
        vars(config).pop("quantization_config", None)
    config.save_pretrained(folder)
    processor.save_pretrained(folder)
    for file in weight_files:
        (folder / file.name).symlink_to(file.resolve(strict=True))


def named_by_content(draft: Path, cache: Path) -> Path:
    """Copy `draft` into `cache`, at a path that only its content decides. Return that path, or `draft` on failure.

    A link's target counts as its content, so the copy links to the very files that the caller has just found.
    """
    contents = _contents(draft)
    digest = hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()
    folder = cache.absolute() / f"open-r1-models-{os.getuid()}" / digest[:32]  # users may share a cache
    try:
        cache.mkdir(parents=True, exist_ok=True)
        folder.parent.mkdir(mode=0o700, exist_ok=True)
        if _contents(folder) != contents:
            _publish(draft, folder)
    except OSError as error:
        rank_logger.warning(
            f"vLLM's model folder cannot be kept in {cache} ({error}), so vLLM will compile the model at every start. "
            "Set VLLM_CACHE_ROOT to a folder that can be written."
        )
        return draft
    return folder


def _contents(folder: Path) -> dict[str, str]:
    """Return each file's hash and each link's target, by their paths in the folder."""
    return {
        str(path.relative_to(folder)): (
            f"link to {path.readlink()}" if path.is_symlink() else hashlib.sha256(path.read_bytes()).hexdigest()
        )
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def _publish(draft: Path, folder: Path) -> None:
    """Make `folder` equal to `draft`. By renames and not under a lock, which not every cluster's file system has."""
    with tempfile.TemporaryDirectory(prefix="draft-", dir=folder.parent) as staging:
        staged = shutil.copytree(draft, Path(staging, "model"), symlinks=True)
        try:
            staged.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
            _repair(staged, folder)  # another process was first, or the folder has been damaged


def _repair(staged: Path, folder: Path) -> None:
    """Replace only what differs, since a running engine may be reading the rest."""
    wanted, found = _contents(staged), _contents(folder)
    for name in found.keys() - wanted.keys():
        (folder / name).unlink(missing_ok=True)
    for name, _ in wanted.items() - found.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).replace(folder / name)
