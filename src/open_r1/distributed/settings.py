"""Checking and completing the backend's settings, before transformers reads them."""

import importlib.util
import json
import os
from pathlib import Path
from typing import Any

import torch
from accelerate import ParallelismConfig

from open_r1.distributed.backend import is_set, uses_fsdp
from open_r1.distributed.devices import refuse_unusable_gpu
from open_r1.utils.errors import UsageError, suggestion
from open_r1.utils.files import read_mapping

_SHIPPED = Path(__file__).with_name("configs")  # in a checkout, a link to local_scripts/
_FSDP_KEYS = (
    "version",
    "reshard_after_forward",
    "cpu_offload",
    "shard_size",
    "state_dict_type",
    "auto_wrap_policy",
    "transformer_layer_cls_to_wrap",
    "min_num_params",
    "cpu_ram_efficient_loading",
)


def resolve_backend(args: Any) -> None:
    """Check and complete the device's and the backend's settings. Call first in a `TrainingArguments.__post_init__`."""
    if args.fsdp_config and not args.fsdp:  # transformers would ignore it
        args.fsdp = True
    uses_deepspeed = bool(args.deepspeed) or is_set("ACCELERATE_USE_DEEPSPEED")
    if uses_deepspeed and uses_fsdp(args):
        raise UsageError("--deepspeed and --fsdp are two backends. Choose one.")
    _choose_device(args)
    if args.deepspeed:
        args.deepspeed = _deepspeed_config(args.deepspeed, args.use_cpu)
    if (uses_deepspeed or uses_fsdp(args)) and "LOCAL_RANK" not in os.environ:
        flag = "--deepspeed" if uses_deepspeed else "--fsdp"
        raise UsageError(f"{flag} needs a launcher. Start the run with: torchrun --nproc_per_node=N …")
    if uses_fsdp(args):
        _resolve_fsdp(args)
    if uses_deepspeed and args.use_cpu:
        import deepspeed

        # accelerate does this only for GPUs. Without it, ZeRO-3 would see a world of one process.
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


def _choose_device(args: Any) -> None:
    if not args.use_cpu:
        refuse_unusable_gpu()
    has_accelerator = torch.accelerator.is_available()
    launched_with = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if args.bf16 is None and not args.fp16 and launched_with in ("bf16", "fp16"):
        args.bf16, args.fp16 = launched_with == "bf16", launched_with == "fp16"
    if (args.use_cpu or not has_accelerator) and args.bf16 is None:
        args.bf16 = False
    # Whoever names a device to accelerate has arranged its backend too.
    args.use_cpu = args.use_cpu or not (has_accelerator or "ACCELERATE_TORCH_DEVICE" in os.environ)
    if args.use_cpu and uses_fsdp(args):
        raise UsageError("--fsdp needs GPUs: on a CPU, accelerate would run plain DDP in its place.")
    if args.use_cpu and args.fp16:
        raise UsageError("--fp16 needs a GPU. On a CPU use --bf16, or leave it out for fp32.")


def backend_config(flag: str, given: Any) -> dict[str, Any]:
    """Read a backend's config from an object, its JSON, a file, or the name of a shipped config."""
    if isinstance(given, dict):
        return json.loads(json.dumps(given))
    if str(given).startswith("{"):
        return json.loads(given)
    if Path(given).is_file():
        return read_mapping(Path(given))
    # The package has them too, so a checkout's command works wherever it is installed.
    shipped = {file.stem: file for file in sorted(_SHIPPED.glob("zero*" if flag == "--deepspeed" else "fsdp*"))}
    name = os.path.normpath(given).removeprefix("local_scripts/").removesuffix(".json")
    if name not in shipped:
        raise UsageError(f"{flag} {given} does not exist. Give a file, or one of {', '.join(shipped)}.")
    return read_mapping(shipped[name])


def _deepspeed_config(given: Any, on_cpu: bool) -> dict[str, Any]:
    config = backend_config("--deepspeed", given)
    if importlib.util.find_spec("deepspeed") is None:
        raise UsageError('--deepspeed needs DeepSpeed. Install it with: pip install ".[deepspeed]"')
    zero = config.get("zero_optimization", {})
    if zero.get("stage") not in (1, 2, 3):
        raise UsageError("--deepspeed needs zero_optimization.stage 1, 2 or 3. Without ZeRO, leave it out for DDP.")
    if zero["stage"] == 3 and not zero.setdefault("stage3_gather_16bit_weights_on_model_save", True):
        raise UsageError("--deepspeed must set stage3_gather_16bit_weights_on_model_save, or no model would be saved.")
    if config.get("bf16", {}).get("check_grad_overflow") is False:
        raise UsageError(
            "--deepspeed must not turn check_grad_overflow off, or a NaN gradient would reach the weights."
        )
    if zero["stage"] == 1 and "bf16" in config:
        # To sum in fp32, ZeRO-1 takes an optimizer that would drop gradients when a backward pass spans several calls.
        config["bf16"].setdefault("immediate_grad_update", True)
    for name in ("offload_optimizer", "offload_param"):
        if on_cpu and name in zero:
            zero[name]["pin_memory"] = False  # there is no GPU to pin it for
    return config


def _resolve_fsdp(args: Any) -> None:
    config = {
        key.removeprefix("fsdp_"): value
        for key, value in backend_config("--fsdp_config", args.fsdp_config or {}).items()
    }
    if config.pop("activation_checkpointing", False) or is_set("FSDP_ACTIVATION_CHECKPOINTING"):
        raise UsageError("FSDP's activation_checkpointing is not supported. Use --gradient_checkpointing.")
    if unknown := config.keys() - _FSDP_KEYS:
        key = min(unknown)
        raise UsageError(
            f"--fsdp_config cannot set {key}.{suggestion(key, _FSDP_KEYS)} It takes {', '.join(_FSDP_KEYS)}."
        )
    if str(config.get("version", 2 if args.fsdp else os.environ.get("FSDP_VERSION", 1))) != "2":
        raise UsageError("Only FSDP2 is supported. Set `version` (or accelerate's `fsdp_version`) to 2.")

    processes = int(os.environ.get("WORLD_SIZE", "1"))
    size = config.pop("shard_size", processes)
    size = int(os.environ.get("LOCAL_WORLD_SIZE", processes)) if size == "node" else size
    if size != processes:
        sizes = [n for n in range(2, processes + 1) if processes % n == 0]
        if size not in sizes:
            raise UsageError(f"--fsdp_config shard_size is {size}. With {processes} processes, use one of {sizes}.")
        args.parallelism_config = ParallelismConfig(dp_replicate_size=processes // size, dp_shard_size=size)

    # That option gives one rank the whole model. Here each reads its own shards, so it is never needed.
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    if args.fsdp:
        args.fsdp_config = config | {"cpu_ram_efficient_loading": False}
    if config.get("cpu_offload"):  # these make accelerate add a backend for gradients that live on the CPU
        os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_OFFLOAD_PARAMS="true")
