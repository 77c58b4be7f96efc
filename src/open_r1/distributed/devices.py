"""Refusing a GPU that is present but that this torch cannot use. Left alone, torch would fall back to the CPU.

The recipes run this as `python -m open_r1.distributed.devices PROCESSES FLAGS` before they launch any rank.
"""

import logging
import os
import re
import shutil
import subprocess
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from open_r1.distributed.backend import is_set
from open_r1.utils.errors import UsageError, first_line
from open_r1.utils.files import read_mapping
from open_r1.utils.flags import flag
from open_r1.utils.parser import ConfigFlags, peek

logger = logging.getLogger(__name__)

_OLDEST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA
_DEVICE_FILES = Path("/dev")
_SECONDS_FOR_NVIDIA_SMI = 30


@dataclass(frozen=True)
class _Gpu:
    name: str
    driver: int | None = None  # its major version
    capability: tuple[int, ...] | None = None


def refuse_unusable_gpu(processes: int | None = None) -> None:
    """Raise a `UsageError` with the cause and the cure if the machine has an NVIDIA GPU that torch cannot use.

    Call it unless `--use_cpu` was given. It passes on a machine with no GPU, and if the environment asks for the CPU.
    `processes` is how many of the visible GPUs will be used: by default, one for each of this node's processes.
    """
    if _asks_for_cpu():
        return
    with warnings.catch_warnings():  # torch warns of the same faults, and ours is to be the one message
        warnings.filterwarnings("ignore", module=r"torch\.cuda")
        if not torch.accelerator.is_available():
            fault = _why_unavailable()
        elif torch.version.cuda and torch.cuda.is_available():
            fault = _missing_kernels(processes or int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
        else:  # another maker's accelerator
            fault = None
    if fault:
        raise UsageError(f'{fault} To compute on the CPU instead, set CUDA_VISIBLE_DEVICES="".')


def _asks_for_cpu() -> bool:
    """Whether the environment hides the GPUs or chooses the CPU.

    CUDA reads its list up to the first entry that is no device, such as -1 or Slurm's NoDevFiles.
    """
    names_a_gpu = re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    return not names_a_gpu or is_set("ACCELERATE_USE_CPU")


def _why_unavailable() -> str | None:
    """Why torch cannot use this machine's GPU, or None if there is no GPU."""
    # A driver before 510 refuses the whole query for its last field.
    answer = _ask_nvidia_smi("name,driver_version,compute_cap")
    if "compute_cap" in answer:
        answer = _ask_nvidia_smi("name,driver_version")
    if "version mismatch" in answer and any(os.access(file, os.W_OK) for file in _DEVICE_FILES.glob("nvidia[0-9]*")):
        return "The NVIDIA driver that is loaded is not the one that is installed, as after an update. Reboot."
    gpus = [
        _Gpu(name, int(driver), (int(major), int(minor)) if major else None)
        for name, driver, major, minor in re.findall(r"^(.+?), (\d+)\.[\d.]+(?:, (\d+)\.(\d+))?", answer, re.MULTILINE)
    ]
    if not gpus:
        return None

    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    index = int(first) if first.isdigit() else 0
    if index >= len(gpus):
        return f"CUDA_VISIBLE_DEVICES starts with {first}, and this machine's last GPU is {len(gpus) - 1}. Name one."
    gpu = gpus[index]
    opening = f"This machine has a GPU ({gpu.name}), but torch {torch.__version__}"
    if torch.version.cuda is None:
        return f"{opening} was built without CUDA. {_cure(gpu)}"
    needed = _OLDEST_DRIVER.get(int(torch.version.cuda.split(".")[0]), 0)
    if gpu.driver is not None and gpu.driver < needed:
        return f"{opening} needs NVIDIA driver {needed} or later, and this one is {gpu.driver}. {_cure(gpu)}"
    if failure := _failure_to_start():
        return f"{opening} cannot use it. {failure}"
    return None


def _ask_nvidia_smi(fields: str) -> str:
    """What nvidia-smi prints, errors included. It lists only the GPUs that this container or job was given."""
    if (program := shutil.which("nvidia-smi")) is None:
        return ""
    command = [program, f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS_FOR_NVIDIA_SMI)
    except (OSError, subprocess.TimeoutExpired) as error:
        logger.warning(f"torch finds no GPU, and nvidia-smi cannot say if there is one: {first_line(error)}")
        return ""
    return done.stdout + done.stderr


def _failure_to_start() -> str | None:
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return (
            f'CUDA does not start: "{first_line(error)}". Check the driver and CUDA_VISIBLE_DEVICES, '
            "and that a container is given the driver's compute libraries."
        )
    return None


def _missing_kernels(processes: int) -> str | None:
    """Say which GPU this build of torch has no kernels for, if any.

    It reads the build's list, since running a kernel would leave a context on other ranks' GPUs.
    """
    if failure := _failure_to_start():  # with PYTORCH_NVML_BASED_CUDA_CHECK, torch has not tried yet
        return _why_unavailable() or failure
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for index in range(min(processes, torch.cuda.device_count()) if built else 0):
        major, minor = capability = torch.cuda.get_device_capability(index)
        # Machine code runs on later cards of its own generation, and PTX on all later ones.
        if not any((int(a), int(b)) <= capability and (kind == "compute" or int(a) == major) for kind, a, b in built):
            gpu = _Gpu(torch.cuda.get_device_name(index), capability=capability)
            others = " Or leave it out of CUDA_VISIBLE_DEVICES." if torch.cuda.device_count() > 1 else ""
            return (
                f"GPU {index} ({gpu.name}) has compute capability {major}.{minor}, and torch {torch.__version__} has "
                f"kernels only for {', '.join(dict.fromkeys(f'{a}.{b}' for _, a, b in built))}. {_cure(gpu)}{others}"
            )
    return None


def _cure(gpu: _Gpu) -> str:
    """Say which build of torch suits the card and its driver. docs/install.md has the table."""
    capability, driver = gpu.capability or (8, 0), gpu.driver or _OLDEST_DRIVER[13]
    if capability < (5, 0):
        return "No supported release of torch runs on so old a card."
    has_cuda_13 = driver >= _OLDEST_DRIVER[13]
    # CUDA 13 has dropped the cards before Turing, and 12.6 does not know Blackwell.
    major, build = (13, "cu130") if capability >= (10, 0) or (has_cuda_13 and capability >= (7, 5)) else (12, "cu126")
    steps = []
    if driver < _OLDEST_DRIVER[major] or (major == 13 and gpu.driver is None):
        steps.append(f"use driver {_OLDEST_DRIVER[major]} or later")
    if not (torch.version.cuda or "").startswith("13." if major == 13 else "12.6"):
        steps.append(
            f"install a build that suits it: `pip uninstall -y torch torchvision && pip install "
            f"torch=={torch.__version__.split('+')[0]} torchvision --index-url https://download.pytorch.org/whl/{build}`"
        )
    elif gpu.driver is None:  # the right CUDA, built for other cards
        steps = ["install a build of torch that has them, from https://pytorch.org/get-started/locally/"]
    return f"To use the GPU, {', and '.join(steps)}."


@dataclass
class _LaunchFlags(ConfigFlags):
    help: str | None = flag(None, "Only explain the flags.", aliases=["-h"], nargs="?", const="")
    use_cpu: bool | None = flag(None, "Train on the CPU.")


def main(argv: Sequence[str]) -> int:
    """Check for a launch of so many processes, or `auto`, unless its flags ask for help or for the CPU."""
    processes, *flags = argv
    try:
        given = peek(_LaunchFlags, flags, "open-r1 grpo")
        if given.use_cpu is None and given.config is not None and given.config.is_file():
            given.use_cpu = read_mapping(given.config).get("use_cpu")
        if given.help is None and str(given.use_cpu).lower() not in ("true", "t", "yes", "y", "1"):
            refuse_unusable_gpu(int(processes) if processes.isdigit() else sys.maxsize)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
