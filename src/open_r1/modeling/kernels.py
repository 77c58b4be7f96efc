"""Kernels that would be fetched or compiled at run time. A GPU node may have no network and no compiler."""

import importlib.util
import sys
from types import SimpleNamespace

import torch
from transformers import PreTrainedModel

from open_r1.modeling.parameters import visiting
from open_r1.utils.errors import UsageError, first_line
from open_r1.utils.patching import replaced


def set_hub_kernels(model: PreTrainedModel, device: torch.device, is_wanted: bool) -> None:
    """Give the model the Hub's kernels for the device that it will compute on, or take away any that it has."""
    if not is_wanted:
        model.use_kernels = False
        return
    # transformers goes by the first weight's device, and a model may rest on the CPU.
    first = model.get_submodule(next(model.named_parameters())[0].rpartition(".")[0])
    try:
        with visiting(first, device):
            model.set_use_kernels(True)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"use_kernels cannot be honoured: {first_line(error)} Leave it out of --model_init_kwargs."
        ) from error


def import_bitsandbytes_offline() -> None:
    """Import bitsandbytes, if it is installed, before TRL or peft does.

    On a processor with AVX-512 BF16, its import would download a kernel for CPUs from the Hub, and wait for that.
    """
    if "bitsandbytes" in sys.modules or not all(map(importlib.util.find_spec, ("bitsandbytes", "kernels"))):
        return
    no_kernel = SimpleNamespace(gemm_4bit_forward=None)
    with replaced(importlib.import_module("kernels"), get_kernel=lambda *args, **options: no_kernel):
        importlib.import_module("bitsandbytes")


def disable_triton_overrides() -> None:
    """Keep torch on its prebuilt kernels.

    Recent releases send a `bmm` of outer products to Triton, which fails without gcc and Python's headers
    (pytorch issue 196977). Rotary embeddings and the first decoding step both make one.
    """
    if (overrides := getattr(torch.backends, "python_native", None)) is not None:
        overrides.triton.enabled = False
