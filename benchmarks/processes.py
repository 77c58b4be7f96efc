"""Each measurement gets a fresh process, so that it starts from nothing and has its own peak of memory."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from multiprocessing import get_context
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


def in_own_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def launch(processes: int, arguments: Sequence[str], **variables: str) -> None:
    """Python with these arguments, under torchrun on loopback if there are several processes."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = ["--master_addr=127.0.0.1", f"--master_port={listener.getsockname()[1]}"]
    torchrun = ["-m", "torch.distributed.run", f"--nproc_per_node={processes}", *address] * (processes > 1)
    subprocess.run([sys.executable, *torchrun, *arguments], check=True, stdout=sys.stderr, env=os.environ | variables)


def describe_machine(threads: int | None = None) -> str:
    cpu = f"CPU, {threads or torch.get_num_threads()} threads"
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else cpu
    packages = ("torch", "transformers", "trl", "flash-attn")
    versions = {name: found.version for name in packages for found in metadata.distributions(name=name)}
    return f"{device}; {', '.join(f'{name} {version}' for name, version in versions.items())}"
