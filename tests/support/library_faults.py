"""Each function tells whether a library still has a fault that we patch, or gives None where it cannot tell.

Run as a script, in a process that nothing has patched. It prints the answers as JSON.
"""

import tests  # noqa: F401 (first, so that the other imports are quick)

# isort: split
import copy
import importlib.util
import json
import sys
import tempfile
from contextlib import suppress
from unittest import mock

import torch
import transformers
from torch import nn

from tests.support import data
from tests.support.checkpoints import load


def has(package):
    return importlib.util.find_spec(package) is not None


def repacks_on_this_cpu():
    from bitsandbytes.functional import has_avx512bf16

    return has_avx512bf16()


def import_bitsandbytes_offline(folders):
    if not (has("bitsandbytes") and has("kernels")):
        return None
    assert "bitsandbytes" not in sys.modules
    with mock.patch("kernels.get_kernel", side_effect=OSError) as download:
        return download.called if repacks_on_this_cpu() else None


def keep_quantized_layout(folders):
    if not (has("bitsandbytes") and repacks_on_this_cpu()):
        return None
    from bitsandbytes.nn import Linear4bit

    layer = Linear4bit(64, 64, quant_type="nf4").to("cpu").eval()
    before = layer.weight.flatten().clone()
    layer(torch.randn(1, 64))
    return not torch.equal(layer.weight.flatten(), before)


def keep_adapter_in_fp32(folders):
    import peft
    import trl

    model, processor = load(folders["qwen2_vl"])
    model.is_loaded_in_4bit = True
    args = trl.GRPOConfig(folders["scratch"], use_cpu=True, bf16=True, report_to="none")
    options = {"processing_class": processor, "peft_config": peft.LoraConfig(target_modules=["q_proj"])}
    trainer = trl.GRPOTrainer(model, lambda **_: [], args, data.dataset(), **options)
    return any(weight.dtype == torch.bfloat16 for weight in trainer.model.parameters() if weight.requires_grad)


def make_fused_head_copyable(folders):
    from trl.trainer.utils import add_fused_lm_head

    model = load(folders["qwen2_vl"])[0]
    add_fused_lm_head(model)
    copied = copy.deepcopy(model)
    copied.lm_head.weight.data.zero_()
    return bool(copied(input_ids=torch.tensor([[1]])).logits.any())


def disable_triton_overrides(folders):
    overrides = getattr(torch.backends, "python_native", None)
    if overrides is None or torch.version.cuda is None:
        return None
    return overrides.triton.enabled and "bmm" in overrides.get_dsl_operations("triton")


def fix_gradient_dtypes(folders):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    layer = nn.Linear(2, 2).requires_grad_(False)
    layer.weight.data = layer.weight.data.bfloat16()  # and the bias stands for an adapter, in fp32
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    fully_shard(layer, mesh=init_device_mesh("cpu", (1,)), mp_policy=policy)
    with torch.no_grad():
        layer(torch.ones(2))
    layer.reshard()
    layer.bias.requires_grad_(True)
    try:
        layer(torch.ones(2)).sum().backward()
    except RuntimeError as error:
        assert "dtype" in str(error)
        return True
    return False


def plain_trainer(folders):
    args = transformers.TrainingArguments(folders["scratch"], use_cpu=True, max_steps=1, report_to="none")
    return transformers.Trainer(load(folders["qwen2_vl"])[0], args, train_dataset=[{"input_ids": [1]}])


def saving_under_live_names(folders):
    trainer = plain_trainer(folders)
    trainer.save_model()
    weight = trainer.model.model.visual.patch_embed.proj.weight.data.zero_()
    trainer._load_from_checkpoint(folders["scratch"])
    return not weight.any()


def is_in_train(folders):
    trainer = plain_trainer(folders)
    with mock.patch.object(trainer, "training_step", side_effect=ZeroDivisionError), suppress(ZeroDivisionError):
        trainer.train()
    return trainer.is_in_train


def set_epoch(folders):
    from accelerate.data_loader import prepare_data_loader, skip_first_batches

    sampler = torch.utils.data.SequentialSampler(range(8))
    sampler.set_epoch = mock.Mock()
    loader = torch.utils.data.DataLoader(range(8), sampler=sampler)
    skip_first_batches(prepare_data_loader(loader, num_processes=2, process_index=0), 1).set_epoch(3)
    return not sampler.set_epoch.called


def patch_router_setting(folders):
    return not hasattr(transformers.Qwen3VLMoeTextConfig(), "output_router_logits")


def patch_merging_under_autocast(folders):
    model = load(folders["smolvlm"])[0].model
    if not hasattr(model, "inputs_merger"):
        return False
    ids, width = torch.tensor([[model.config.image_token_id]]), model.config.text_config.hidden_size
    try:
        model.inputs_merger(ids, torch.zeros(1, 1, width), torch.zeros(1, 1, width).bfloat16())
    except RuntimeError as error:
        assert "dtype" in str(error)
        return True
    return False


def patch_positions_after_videos(folders):
    model = load(folders["qwen2_vl"])[0].model
    kinds = torch.tensor([[0, *[2] * 8, 0]])  # eight times of one token each
    positions, _ = model.get_rope_index(torch.zeros_like(kinds), kinds, video_grid_thw=torch.tensor([[8, 2, 2]]))
    return bool(positions[0, 0, -1] <= positions[:, 0, :-1].max())


ZERO3 = {"train_batch_size": 1, "zero_optimization": {"stage": 3}}


def patch_transposing_under_zero3(folders):
    from transformers.core_model_loading import Transpose

    model, experts = nn.ParameterDict({"experts": torch.empty(0)}), torch.zeros(2, 3, 4)
    model.experts.ds_shape = experts.shape
    names = ["experts"], ["experts"]
    converter = Transpose(1, 2, check_dims=True)
    converted = converter.convert({"experts": experts}, *names, model=model, full_layer_name="experts")
    return converted["experts"].shape != experts.shape


def import_model_code(folders):
    if not has("deepspeed"):
        return None
    import deepspeed

    with deepspeed.zero.Init(config_dict_or_path=ZERO3):

        class Part(nn.Module):
            pass

        Part.__init__ = as_decorated = lambda self: None
    return Part.__init__ is not as_decorated


def loading_whole(folders):
    if not has("deepspeed"):
        return None
    run = transformers.integrations.HfDeepSpeedConfig(ZERO3)  # noqa: F841 (it counts while it is held)
    return hasattr(load(folders["qwen2_vl"])[0].lm_head.weight, "ds_id")


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as scratch:
        folders = {"qwen2_vl": sys.argv[1], "smolvlm": sys.argv[2], "scratch": scratch}
        answers = {name: globals()[name](folders) for name in sys.argv[3:]}
    print("FAULTS", json.dumps(answers))
