"""The reference model: sharded as the policy is, or else kept on the CPU between uses."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import TrainingArguments
from trl.models import prepare_deepspeed
from trl.trainer.utils import create_model_from_path, disable_dropout_in_model

from open_r1.distributed import fsdp
from open_r1.distributed.backend import Backend, own_part
from open_r1.modeling.loading import set_hub_kernels
from open_r1.modeling.parameters import cast_linear_layers, pin, visiting
from open_r1.runs.checkpoints import REFERENCE_FOLDER, holds_reference
from open_r1.runs.model_setup import ModelSetup, half_dtype, loading_options
from open_r1.sharing.scoring import prepare_model


class Reference:
    """A frozen second model: the reference, or a teacher."""

    def __init__(
        self,
        name: str,
        policy: Any,
        setup: ModelSetup,
        args: TrainingArguments,
        accelerator: Accelerator,
        offload: bool,
    ) -> None:
        self.location = str(Path(name).resolve()) if Path(name).exists() else name
        self._backend = Backend.of(args)
        self._accelerator = accelerator
        self._policy = policy
        self._has_moved = False
        options = loading_options(setup, args, policy.dtype)
        if self._backend.zero_stage and (half := half_dtype(args)):  # as DeepSpeed casts the policy
            options["dtype"] = half
        self._bare = create_model_from_path(name, **options)
        self._bare.requires_grad_(False).eval()
        disable_dropout_in_model(self._bare)
        set_hub_kernels(self._bare, accelerator.device, setup.uses_hub_kernels)
        prepare_model(self._bare, setup.sharing)
        # A reference that follows the policy needs fp32 for its small moves.
        if (half := half_dtype(args)) and self._backend.is_plain and not getattr(args, "sync_ref_model", False):
            cast_linear_layers(self._bare, half)

        self.model = self._bare
        self._rests_on_cpu = offload and not self._backend.shards_weights
        if self._backend.zero_stage == 3:
            self.model = prepare_deepspeed(self._bare, accelerator)
        elif self._backend.fsdp:
            fsdp.shard(self._bare, accelerator, setup.dtype)
        elif offload:
            pin(self._bare, accelerator.device)
        else:
            self._bare.to(accelerator.device)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with visiting(self._bare, self._accelerator.device) if self._rests_on_cpu else nullcontext():
            yield
        fsdp.reshard(self._bare)

    def follow_policy(self, share: float) -> None:
        """Move that share of the way to the policy's weights, for `--sync_ref_model`."""
        # Both are sharded alike, so no weights are gathered. A copy to the CPU waits for our last visit's.
        for ours, theirs in zip(self._parts().values(), map(own_part, self._policy.parameters()), strict=True):
            ours.lerp_(theirs.to(ours), share)
        self._has_moved = True

    def has_the_policys(self, names: Iterable[str]) -> bool:
        """Whether this process's part of those parameters is the same in both models."""
        ours, theirs = self._parts(), dict(self._policy.named_parameters())
        return all(name in ours and torch.equal(ours[name], own_part(theirs[name]).to(ours[name])) for name in names)

    def save(self, checkpoint: Path, is_saving_process: bool) -> None:
        """Save the weights if they have moved. Otherwise they are loaded again by their name."""
        if self._has_moved and (self._backend.shards_weights or is_saving_process):
            (checkpoint / REFERENCE_FOLDER).mkdir(parents=True, exist_ok=True)
            save_file({name: part.to("cpu", copy=True) for name, part in self._parts().items()}, self._file(checkpoint))

    def restore(self, checkpoint: Path) -> None:
        if holds_reference(checkpoint):
            with safe_open(self._file(checkpoint), "pt") as saved:
                for name, part in self._parts().items():
                    part.copy_(saved.get_tensor(name))
            self._has_moved = True

    def _file(self, checkpoint: Path) -> Path:
        rank = self._accelerator.process_index if self._backend.shards_weights else 0
        return checkpoint / REFERENCE_FOLDER / f"rank{rank}.safetensors"

    def _parts(self) -> dict[str, torch.Tensor]:
        if self._backend.zero_stage == 3:  # it keeps whole copies of small parameters, which would go stale
            self.model.empty_partition_cache()
        return {name: own_part(parameter) for name, parameter in self._bare.named_parameters()}
