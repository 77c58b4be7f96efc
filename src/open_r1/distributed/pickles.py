"""Loading a checkpoint's state without running code that it holds.

transformers loads its own files with `weights_only`. DeepSpeed and torch's sharded checkpoints do not.
"""

import importlib
import os
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from open_r1.utils.errors import UsageError

# Beside tensors and plain values. None of these does more than hold its arguments.
_IN_DEEPSPEEDS_FILES = {
    "deepspeed.runtime.zero.config": ("ZeroStageEnum",),
    "deepspeed.runtime.fp16.loss_scaler": ("LossScaler", "DynamicLossScaler"),
    "deepspeed.utils.tensor_fragment": ("fragment_address",),
}
_IN_SHARD_INDEXES = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata\.[A-Z_][A-Z]?\w+|filesystem\._StorageInfo)"
    r"|torch\.serialization\._get_layout|torch\.(Size|b?float\d+|u?int\d+|bool)|pathlib(\._local)?\.PosixPath"
)


@contextmanager
def weights_only(checkpoint: str | Path, uses_deepspeed: bool) -> Iterator[None]:
    """Make every `torch.load` inside refuse what is not on the allow-list."""
    modules = _IN_DEEPSPEEDS_FILES.items() if uses_deepspeed else ()
    allowed = [getattr(importlib.import_module(module), name) for module, names in modules for name in names]
    forced = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    before = {name: os.environ.get(name, "0") for name in forced}
    os.environ.update(forced)
    try:
        for index in Path(checkpoint).glob("*/.metadata"):  # which torch is about to read with plain pickle
            with index.open("rb") as file:
                _ShardIndexReader(file).load()
        with torch.serialization.safe_globals(allowed):
            yield
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        what = f"{found[1]}, which is" if found else "a pickle that is damaged or"
        raise UsageError(
            f"{checkpoint} cannot be resumed: it holds {what} not a training state, and could run code. "
            "To start a new run from its weights, pass it as --model_name_or_path."
        ) from error
    finally:
        os.environ.update(before)


class _ShardIndexReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not _IN_SHARD_INDEXES.fullmatch(f"{module}.{name}"):
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
        return super().find_class(module, name)
