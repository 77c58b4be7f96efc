"""The kernels that only a GPU has, against the unshared path."""

import pytest
import torch
from transformers.utils import is_flash_attn_2_available

from tests.support import data, plain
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
    assert ("packed rows on flash-attn" in capsys.readouterr().err) == (attention != "sdpa")
    sampled = completions(tmp_path)

    def replay(trainer, *args, **kwargs):  # rounding could tip a sample the other way
        trainer._generation.completion_ids = sampled
        return sampled, None, None

    monkeypatch.setattr("open_r1.trainer.Qwen2VLGRPOTrainer._generate_single_turn", replay)
    unshared = step(checkpoint(), tmp_path, bf16=True, share_prompt=False)
    assert plain.overall_error(shared, unshared) < 0.1
