"""Which backend a run's arguments choose, whether by flags or by `accelerate launch`."""

import os
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class Backend:
    processes: int
    zero_stage: int | None = None  # DeepSpeed's
    fsdp: bool = False

    @classmethod
    def of(cls, args: Any) -> "Backend":
        plugin = args.deepspeed_plugin
        return cls(args.world_size, None if plugin is None else plugin.zero_stage, uses_fsdp(args))

    @property
    def shards_weights(self) -> bool:
        return self.fsdp or self.zero_stage == 3

    @property
    def name(self) -> str:
        if self.zero_stage is not None:
            return f"DeepSpeed ZeRO-{self.zero_stage}"
        return "FSDP2" if self.fsdp else "DDP" if self.processes > 1 else "one process"

    @property
    def is_plain(self) -> bool:
        """Whether every process holds the whole model and optimizer."""
        return self.zero_stage is None and not self.fsdp


def uses_fsdp(args: Any) -> bool:
    return bool(args.fsdp) or is_set("ACCELERATE_USE_FSDP")


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1")


def own_part(parameter: Tensor) -> Tensor:
    """The storage of a parameter that this process holds: all of it, or its shard."""
    if hasattr(parameter, "ds_tensor"):
        return parameter.ds_tensor.data
    return parameter.to_local().data if isinstance(parameter, DTensor) else parameter.data
