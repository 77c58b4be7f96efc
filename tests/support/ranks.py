"""A training command with faults to order, after which each rank reports the engine that it really used.

FAULT=NAME:STEP:RANK strikes in that step on that rank. COMMAND names one other than grpo.
FSDP_ON_CPU=1 lets accelerate run FSDP over gloo. LOSS_FACTOR scales the loss in a subclass.
"""

import tests  # noqa: F401 (first, so that the other imports are quick)

# isort: split
import importlib
import json
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import torch
import transformers.training_args
from accelerate import DistributedType, PartialState
from torch.distributed.tensor import DTensor

from open_r1.cli import COMMANDS, run_command
from open_r1.sampling import decoding
from open_r1.utils.patching import replaced


def own_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


class Reporting:
    def __init__(self, **options):
        self.prefetching = []  # for each micro-batch: whether ZeRO-3's trace lasted through its backward pass
        samples, is_loaded = [own_bytes()], threading.Event()

        def watch():
            while not is_loaded.wait(0.005):
                samples.append(own_bytes())

        threading.Thread(target=watch, daemon=True).start()
        super().__init__(**options)
        is_loaded.set()
        self.loading_bytes = max(*samples, own_bytes()) - samples[0]

    def strikes(self, name, step=None):
        step = self.state.global_step + 1 if step is None else step
        return f"{name}:{step}:{self.args.process_index}" in os.environ.get("FAULT", "").split()

    def backward_with_faults(self, backward, loss, **options):
        for name in ("SIGKILL", "SIGTERM", "SIGINT"):
            if self.strikes(name):
                os.kill(os.getpid(), getattr(signal, name))
        if self.strikes("raises"):
            raise KeyError("the first cause")
        backward(loss * (torch.nan if self.strikes("nan") else 1), **options)

    def training_step(self, *args, **options):
        """Faults go in here, since overriding one of TRL's own methods would take the step through the bridge."""
        if self.strikes("ends_at_once"):
            engine = self._sampler.sampler
            self._sampler.sampler = replace(engine, settings=replace(engine.settings, eos_token_id=(*range(512),)))
        with ExitStack() as faults:
            if self.strikes("stale_images"):
                faults.enter_context(replaced(self._sampler.engine.llm.llm_engine, reset_encoder_cache=lambda: None))
            if self.strikes("recording_fails"):  # and takes 2 s over it
                faults.enter_context(replaced(decoding, DecodingCopy=lambda *given: time.sleep(2) or {}["a weight"]))
            backward = partial(self.backward_with_faults, self.accelerator.backward)
            faults.enter_context(replaced(self.accelerator, backward=backward))
            loss = super().training_step(*args, **options)
        if self.is_deepspeed_enabled and self.model_wrapped.zero_optimization_stage() == 3:
            self.prefetching.append(
                self.model_wrapped.optimizer.parameter_offload.param_coordinator.is_complete_trace()
            )
        return loss

    def _save_rng_state(self, output_dir):
        if self.strikes("killed_while_saving", self.state.global_step):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.strikes("saves_for_35_s", self.state.global_step):
            time.sleep(35)
        super()._save_rng_state(output_dir)

    def train(self, **options):
        super().train(**options)

        def sharded(model):
            return sum(p.numel() == 0 or isinstance(p, DTensor) for p in model.parameters())

        first = next(self.model.parameters())
        engine = self.model_wrapped
        report = {
            "engine": type(engine).__name__,
            "zero": self.is_deepspeed_enabled and int(engine.zero_optimization_stage()),
            "offload": bool(self.is_deepspeed_enabled and engine.zero_offload_optimizer())
            or (
                self.is_fsdp_enabled
                and "CPU" in type(engine._get_fsdp_state()._fsdp_param_group.offload_policy).__name__
            ),
            "mesh": list(first.device_mesh.shape) if isinstance(first, DTensor) else None,
            "sharded": sharded(self.model),
            "reference_sharded": getattr(self, "ref_model", None) and sharded(self.ref_model),
            "critic_sharded": sharded(self.critic.model) if hasattr(self, "critic") else None,
            "teacher_sharded": (teacher := getattr(self, "teacher", None))
            and teacher.frozen
            and sharded(teacher.frozen.model),
            "loading_bytes": self.loading_bytes,
            "prefetching": self.prefetching,
        }
        Path(self.args.output_dir, f"rank{self.args.process_index}.json").write_text(json.dumps(report))


class Scaling(Reporting):
    def compute_loss(self, *args, **options):
        return super().compute_loss(*args, **options) * int(os.environ["LOSS_FACTOR"])


if __name__ == "__main__":
    if os.environ.get("FSDP_ON_CPU") and not torch.cuda.is_available():
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        torch.distributed.init_process_group("gloo")
        transformers.training_args.is_torch_bf16_gpu_available = lambda: True
        PartialState._prepare_backend = lambda *args, **options: ("gloo", DistributedType.MULTI_GPU)
    script = importlib.import_module(COMMANDS[os.environ.get("COMMAND", "grpo")][0])
    mixin = Reporting if os.environ.get("LOSS_FACTOR", "1") == "1" else Scaling
    for name in [name for name in vars(script) if name.endswith("Trainer")]:
        setattr(script, name, type(name, (mixin, getattr(script, name)), {}))
    sys.exit(run_command(script.main, sys.argv[1:]))
