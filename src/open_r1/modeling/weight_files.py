"""The weight files in a model's folder, and a digest that tells them apart by content."""

import functools
import hashlib
import re
from pathlib import Path

import xxhash

from open_r1.utils.processes import ONE_PROCESS, Processes

MODEL_WEIGHTS = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
ADAPTER_WEIGHTS = re.compile(r"adapter_model\.(safetensors|bin)")


def files_named(folder: Path, *names: re.Pattern[str]) -> list[Path]:
    return sorted(file for file in folder.glob("*") if any(name.fullmatch(file.name) for name in names))


def weight_files(folder: Path) -> list[Path]:
    """List a model's or an adapter's weight files, with any index."""
    return files_named(folder, MODEL_WEIGHTS, ADAPTER_WEIGHTS)


def weights_digest(folder: Path, processes: Processes = ONE_PROCESS) -> str | None:
    """A digest of the weights that loading the folder would read, or None if it has none. Processes share the files."""
    files = files_named(folder, MODEL_WEIGHTS) or files_named(folder, ADAPTER_WEIGHTS)
    files = [file for file in files if file.suffix == ".safetensors"] or [f for f in files if f.suffix == ".bin"]
    mine = {file.name: _file_digest(file.resolve(), _stamp(file)) for file in processes.share(files)}
    digests = sorted(item for share in processes.gather(mine) for item in share.items())
    return xxhash.xxh3_64_hexdigest(str(digests).encode()) if digests else None


def _stamp(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


@functools.lru_cache(maxsize=1024)
def _file_digest(file: Path, stamp: tuple[int, ...]) -> str:
    """`stamp` is there for the cache. xxHash is as fast as any disk, and SHA-256 is not."""
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, xxhash.xxh3_128).hexdigest()
