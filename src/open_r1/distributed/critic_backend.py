"""A second model that trains under the run's backend, with an optimizer and a schedule of its own: PPO's critic."""

import copy
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.deepspeed import DeepSpeedEngineWrapper, map_pytorch_optim_to_deepspeed
from torch import Tensor, nn
from torch.optim import Optimizer

from open_r1.distributed.backend import Backend, own_part
from open_r1.distributed.restoring import Hyperparameters, weights_only


class CriticBackend:
    def __init__(
        self, model: nn.Module, optimizer: Optimizer, schedule: Callable[[Optimizer], Any], args: Any, accelerator: Any
    ) -> None:
        """Wrap `model` in the run's backend. Under FSDP, it must be sharded already.

        Call it once the policy has its backend, whose settings are then complete.
        """
        self._bare, self._optimizer = model, optimizer
        self._args, self._backend = args, Backend.of(args)
        if self._backend.zero_stage is not None:
            self.model: Any = self._under_deepspeed(copy.deepcopy(accelerator.deepspeed_config))
        else:
            self.model = model if self._backend.fsdp else accelerator.prepare_model(model)
        self.scheduler = schedule(self._optimizer)

    def _under_deepspeed(self, config: dict[str, Any]) -> Any:
        import deepspeed

        config.pop("optimizer", None)
        offloads = config["zero_optimization"].get("offload_optimizer", {}).get("device", "none") != "none"
        if offloads and config.get("zero_force_ds_cpu_optimizer", True):
            self._optimizer = map_pytorch_optim_to_deepspeed(self._optimizer)
        config["zero_allow_untested_optimizer"] = True
        return deepspeed.initialize(model=self._bare, optimizer=self._optimizer, config=config)[0]

    def accumulating(self) -> AbstractContextManager[Any]:
        """Skip the gradient reduction, around a forward and backward pass that is not its update's last."""
        return self.model.no_sync() if isinstance(self.model, nn.parallel.DistributedDataParallel) else nullcontext()

    def backward(self, loss: Tensor, ends_update: bool = False) -> None:
        if self._backend.zero_stage is None:
            loss.backward()
        else:  # DeepSpeed clips and steps here too
            DeepSpeedEngineWrapper(self.model).backward(loss, sync_gradients=ends_update, scale_wrt_gas=False)

    def update(self) -> float:
        """Step the optimizer and give the gradient's norm. If that is not finite, the weights stay as they were."""
        if self._backend.zero_stage is None:
            norm = nn.utils.clip_grad_norm_(self._bare.parameters(), self._args.max_grad_norm or math.inf).item()
            if math.isfinite(norm):
                self._optimizer.step()
            self._bare.zero_grad()
        else:
            norm = math.nan if self.model.optimizer.overflow else float(self.model.get_global_grad_norm() or 0)
        if math.isfinite(norm):
            self.scheduler.step()
        return norm

    def save(self, folder: Path) -> None:
        """Save the weights that train, the optimizer and the schedule. Every process calls this.

        Frozen weights load again from where they came.
        """
        folder.mkdir(exist_ok=True)
        state = {"scheduler": self.scheduler.state_dict()}
        if self._backend.zero_stage is not None:
            self.model.save_checkpoint(str(folder), "engine", client_state=state, exclude_frozen_parameters=True)
        elif self._backend.fsdp or self._args.should_save:
            torch.save(
                state | {"weights": self._parts(), "optimizer": self._optimizer.state_dict()}, self._file(folder)
            )

    def restore(self, folder: Path) -> None:
        uses_deepspeed = self._backend.zero_stage is not None
        optimizer = self.model.optimizer if uses_deepspeed else self._optimizer
        given = Hyperparameters.of(optimizer, self.scheduler)
        with weights_only(folder, uses_deepspeed):
            if uses_deepspeed:
                state = self.model.load_checkpoint(str(folder), "engine", load_module_strict=False)[1]
            else:
                state = torch.load(self._file(folder), "cpu", weights_only=True)
                for name, part in self._parts().items():
                    part.copy_(state["weights"][name])
                self._optimizer.load_state_dict(state["optimizer"])
        self.scheduler.load_state_dict(state["scheduler"])
        given.apply(optimizer, self.scheduler)

    def _parts(self) -> dict[str, Tensor]:
        return {name: own_part(weight) for name, weight in self._bare.named_parameters() if weight.requires_grad}

    def _file(self, folder: Path) -> Path:
        return folder / f"rank{self._args.process_index if self._backend.fsdp else 0}.pt"
