"""How a run's models are loaded: which kernels they get, where they are put, and in which dtype a reference rests."""

import pytest
import torch
import transformers

from open_r1.modeling.loading import set_hub_kernels
from open_r1.modeling.parameters import cast_linear_layers
from open_r1.runs.model_setup import make_trainable
from tests.support import data
from tests.support.checkpoints import TEXT_FAMILIES, load
from tests.support.decoding import FAMILIES
from tests.support.fake_gpu import fake_gpu
from tests.support.scoring import Scored
from tests.support.training import make_trainer, metrics, train


@pytest.fixture
def kernelized(monkeypatch):
    """Lists each model that is given the Hub's kernels, with the device that they are for."""
    found = []

    def set_use_kernels(model, use_kernels, *arguments, **options):
        if use_kernels:
            found.append((model, model.device.type))

    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", set_use_kernels)
    return found


@pytest.mark.parametrize("command", ["ppo", "distill"])
def test_every_model_of_a_run_gets_the_hubs_kernels_or_none_does(job, teacher, kernelized, command):
    job.command, flags = command, ["--max_steps=1", "--overwrite_output_dir"]
    if command == "distill":
        flags.append(f"--teacher_model_name_or_path={teacher()}")
    kernelized.clear()
    assert job(*flags) == 0 and job.evaluate(job.folder / "eval") == 0 and not kernelized
    assert job(*flags, '--model_init_kwargs={"use_kernels": true}') == 0
    assert len({id(model) for model, _ in kernelized}) == (3 if command == "ppo" else 2)


def test_a_model_that_rests_on_the_cpu_gets_the_gpus_kernels(checkpoint, kernelized):
    model = load(checkpoint(), use_kernels=False)[0]
    with fake_gpu():
        set_hub_kernels(model, torch.device("cuda"), is_wanted=True)
    assert kernelized == [(model, "cuda")] and {weight.device.type for weight in model.parameters()} == {"cpu"}


def test_a_loaded_model_loses_the_kernels_that_nobody_asked_for(checkpoint, tmp_path):
    pytest.importorskip("kernels")
    model = load(checkpoint(), use_kernels=True)[0]
    assert not make_trainer(model, tmp_path).model.use_kernels


def test_a_model_that_is_partly_off_the_gpu_is_refused(checkpoint, tmp_path):
    trainer = make_trainer(checkpoint(), tmp_path)
    trainer.model.hf_device_map = {"model": 0, "lm_head": "cpu"}
    trainer.accelerator = type("OnGPU", (), {"device": torch.device("cuda")})
    with pytest.raises(ValueError, match="Leave device_map out"):
        make_trainable(trainer.model, trainer._run.setup, False, trainer.accelerator)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_casting_linear_layers_ahead_changes_no_bit_under_autocast(checkpoint, family):
    scored = Scored(checkpoint(family), sizes=[[]] * 3 if family in TEXT_FAMILIES else data.MIXED_SIZES)
    with torch.autocast("cpu", torch.bfloat16):
        expected = scored.score().log_probs
        cast_linear_layers(scored.model, torch.bfloat16)
        assert torch.equal(scored.score().log_probs, expected)


@pytest.mark.parametrize(("follows", "dtype"), [(False, torch.bfloat16), (True, torch.float32)])
def test_the_reference_rests_in_bf16_unless_it_follows_the_policy(checkpoint, tmp_path, follows, dtype):
    trainer = make_trainer(checkpoint(), tmp_path, bf16=True, sync_ref_model=follows, reuse_prefill=False)
    train(trainer)
    assert trainer.ref_model.get_decoder().layers[0].mlp.up_proj.weight.dtype == dtype
    assert metrics(tmp_path)[0]["kl"] == 0
