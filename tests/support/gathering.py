"""Models with each kind of adapter. Under torchrun, this compares their gathered shards with the whole model."""

import tests  # noqa: F401 (first, so that the other imports are quick)

# isort: split
import copy
import sys

import peft
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from open_r1.sampling.vllm.weights import policy_weights
from tests.support.checkpoints import load

ADAPTERS = {
    "none": None,
    "lora": {"target_modules": r".*language_model.*\.(q|v)_proj"},
    "dora": {"target_modules": ["q_proj", "o_proj"], "use_dora": True},
    "experts": {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    "whole modules": {"target_modules": ["q_proj"], "modules_to_save": ["merger"]},
}


def adapted(model, kind):
    """The model with a trained adapter, and with an idle one that differs from it, as a reference's does."""
    if ADAPTERS[kind] is None:
        return model
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **ADAPTERS[kind]))
    model.add_adapter("ref", peft.LoraConfig(r=4, **ADAPTERS[kind]))
    for name, parameter in model.named_parameters():
        if {"default", "ref"} & set(name.split(".")):
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def shard(model, backend):
    if backend == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    else:
        import deepspeed

        deepspeed.init_distributed("gloo")
        config = {"train_batch_size": 2, "zero_optimization": {"stage": 3}}
        deepspeed.zero.Init(model, config_dict_or_path=config, dtype=torch.float32)
        assert not any(parameter.numel() for parameter in model.parameters())


if __name__ == "__main__":
    backend, folder = sys.argv[1:]
    torch.distributed.init_process_group("gloo")
    base = load(folder)[0]
    for kind in ADAPTERS:
        model = adapted(copy.deepcopy(base), kind)
        whole = {name: weight.clone() for name, weight in policy_weights(model, torch.float32, "cpu")}
        shard(model, backend)
        gathered = {name: weight.clone() for name, weight in policy_weights(model, torch.float32, "cpu")}
        torch.testing.assert_close(gathered, whole, msg=lambda message, kind=kind: f"{kind}: {message}")
    torch.distributed.destroy_process_group()
