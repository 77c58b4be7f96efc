"""The kernels that only a GPU has, against the unshared path."""

import shutil

import pytest
import torch
from transformers.utils import is_flash_attn_2_available

from open_r1.sampling.drawing import Race
from open_r1.sharing import fused_head
from open_r1.sharing.layers import delta_kernels, paged_kernel
from open_r1.sharing.varlen import KernelCase, suits_flash_attention
from tests.support import data, plain
from tests.support.decoding import FAMILIES, FELL_BACK, Policy, add_adapter, small_pages, tokens
from tests.support.training import completions, make_trainer, train

pytestmark = pytest.mark.gpu


def step(folder, output_dir, **flags):
    dataset = data.dataset(data.ONE_IMAGE_EACH)
    (gradients,) = train(make_trainer(folder, output_dir, dataset, **flags))
    return gradients


def test_fp32_sampling_and_gradients_match_the_unshared_path(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    shared, unshared = (step(checkpoint(), tmp_path / str(s), bf16=False, share_prompt=s) for s in (True, False))
    assert completions(tmp_path / "True") == completions(tmp_path / "False")
    plain.assert_same_gradients(shared, unshared, tolerance=1e-3)


@pytest.mark.parametrize("attention", ["sdpa", "flash_attention_2"])
def test_bf16_kernels_match_the_unshared_path(checkpoint, tmp_path, attention, monkeypatch, capsys):
    if attention != "sdpa" and not is_flash_attn_2_available():
        pytest.skip("needs the flash-attn extra")
    shared = step(checkpoint(), tmp_path, bf16=True, trainer_options={"attn_implementation": attention})
    own_kernel = "torch's variable-length" if torch.cuda.get_device_capability() >= (8, 0) else "SDPA"
    assert f"packed sequences on {own_kernel if attention == 'sdpa' else 'flash-attn'}" in capsys.readouterr().err
    sampled = completions(tmp_path)

    def replay(trainer, *args, **kwargs):  # rounding could tip a sample the other way
        return sampled, None, None

    monkeypatch.setattr("open_r1.trainer.Qwen2VLGRPOTrainer._generate_single_turn", replay)
    unshared = step(checkpoint(), tmp_path, bf16=True, share_prompt=False)
    plain.assert_close_in_16_bits(shared, unshared, 0.25)


@pytest.mark.parametrize("family", FAMILIES)
def test_cuda_graphs_give_eager_steps_tokens_as_slots_refill(checkpoint, family, monkeypatch, caplog):
    small_pages(monkeypatch)
    policy = Policy(checkpoint(family))
    add_adapter(policy.model).to("cuda")
    recorded, eager = (
        policy.sample(policy.sampler(mode, max_new_tokens=40, top_p=0.9, slots=slots))
        for mode, slots in (("auto", 5), ("eager", None))
    )
    assert tokens(recorded) == tokens(eager)
    assert FELL_BACK not in caplog.text
    caplog.clear()
    with torch.autocast("cuda", torch.bfloat16):
        policy.sample(policy.sampler("auto"))
    assert FELL_BACK not in caplog.text


@pytest.mark.parametrize("has_window", [False, True])
def test_the_paged_kernel_agrees_with_the_plain_form(has_window):
    case = KernelCase(torch.device("cuda", 0), torch.bfloat16, 128, 7, has_window=has_window)
    if not (paged_kernel._TAKES_PAGES and suits_flash_attention(case)):
        pytest.skip("needs a newer card or torch")
    assert paged_kernel._fault(case) is None


def test_trls_fused_head_agrees_with_the_plain_form():
    if "stand-in" in torch.cuda.get_device_name() or not shutil.which("gcc"):
        pytest.skip("Triton needs a real device and a C compiler")
    assert fused_head.relative_error(torch.device("cuda"), torch.bfloat16) < 0.02


def test_a_gpu_draws_the_tokens_that_a_cpu_draws():
    logits, keys = torch.randn(64, 1000), torch.randint(-(2**63), 2**63 - 1, (64,))
    on_cpu, on_gpu = (Race(1000, torch.device(to)).choose(logits.to(to), keys.to(to)) for to in ("cpu", "cuda"))
    assert on_cpu.tolist() == on_gpu.tolist()


def test_flas_kernel_agrees_with_the_torch_form():
    pytest.importorskip("fla")
    shape = delta_kernels.DeltaShape(key_heads=16, value_heads=32, key_size=128, value_size=128, kernel_size=4)
    assert delta_kernels._fault(shape, torch.device("cuda"), torch.bfloat16) is None


def test_cuda_graphs_follow_the_weights_through_updates(checkpoint, tmp_path, capsys):
    for mode in ("graph", "eager"):
        settings = {"bf16": False, "decoding": mode, "max_steps": 3, "learning_rate": 0.02}
        train(make_trainer(checkpoint(), tmp_path / mode, data.dataset(data.ONE_IMAGE_EACH), **settings))
    assert completions(tmp_path / "graph") == completions(tmp_path / "eager")
    assert FELL_BACK not in capsys.readouterr().err
