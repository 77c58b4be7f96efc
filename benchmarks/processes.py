"""Each measurement gets a fresh process, so that it starts from nothing and has its own peak of memory."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from multiprocessing import get_context
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


def in_own_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def describe_machine() -> str:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"CPU, {torch.get_num_threads()} threads"
    packages = ("torch", "transformers", "trl", "flash-attn")
    versions = {name: found.version for name in packages for found in metadata.distributions(name=name)}
    return f"{device}; {', '.join(f'{name} {version}' for name, version in versions.items())}"
