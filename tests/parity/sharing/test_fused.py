"""The scoring pass's fused norms and head, against their plain forms."""

import copy

import pytest
import torch
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.gemma4.modeling_gemma4 import Gemma4RMSNorm
from transformers.models.qwen2.modeling_qwen2 import Qwen2RMSNorm

from open_r1.sharing import fused_head
from open_r1.sharing.norms import install_fused_norms
from tests.support.fake_gpu import fake_gpu
from tests.support.launching import run


@pytest.mark.parametrize("kind", [Qwen2RMSNorm, Gemma3RMSNorm, Gemma4RMSNorm])
@pytest.mark.parametrize("dtypes", [("float32", "float32"), ("bfloat16", "bfloat16"), ("float32", "bfloat16")], ids=str)
def test_a_fused_norm_gives_the_models_outputs_and_gradients_in_fewer_kernels(kind, dtypes):
    weight_dtype, dtype = (getattr(torch, name) for name in dtypes)
    plain, hidden, outcomes, kernels = kind(32).to(weight_dtype), torch.randn(2, 5, 32).to(dtype), [], []
    plain.weight.data.normal_()
    install_fused_norms(installed := copy.deepcopy(plain))
    fused = copy.deepcopy(installed)
    installed.weight.data.zero_()  # a copy runs its own weight
    with fake_gpu() as gpu:
        for norm in (plain.to("cuda"), fused.to("cuda")):
            given = hidden.to("cuda").requires_grad_()
            gpu.reset()
            with torch.autocast("cuda", torch.bfloat16):
                output = norm(given)
            gradients = torch.autograd.grad(output, [given, norm.weight], output.detach())
            kernels.append(gpu.calls.total())
            outcomes.append([tensor.detach().cpu() for tensor in (output, *gradients)])
    tolerance = 1e-5 if dtype == torch.float32 else 0.05
    torch.testing.assert_close(*outcomes, rtol=tolerance, atol=tolerance)
    assert 2 * kernels[1] <= kernels[0]


IN_THE_INTERPRETER = """
import sys, torch
from open_r1.modeling.prompt import Group
from open_r1.sharing import head
from open_r1.sharing.fused_head import relative_error
from open_r1.sharing.scoring import score
from tests.support import plain
from tests.support.decoding import Policy

assert relative_error(torch.device("cpu"), torch.float32) < 1e-5
policy, sides = Policy(sys.argv[1]), []
for is_fused in (False, True):
    head.fused_head_works = lambda device, dtype: is_fused
    settings = head.HeadSettings(temperature=0.7, mini_batch_size=1, entropy_gradient=True)
    scores = score(policy.model, [Group(policy.prompts[0], [[5, 6, 7], [8]])], policy.path, settings)
    (scores.log_probs + 0.3 * scores.entropies).sum().backward()
    sides.append((scores.log_probs.detach(), scores.entropies.detach(), plain.gradients(policy.model)))
    policy.model.zero_grad()
torch.testing.assert_close(sides[0][:2], sides[1][:2])
plain.assert_same_gradients(sides[1][2], sides[0][2])
assert not torch.equal(sides[0][1], sides[1][1])
"""


def test_trls_kernel_gives_the_plain_scores_and_gradients_in_tritons_interpreter(checkpoint):
    pytest.importorskip("triton")
    run(["python", "-c", IN_THE_INTERPRETER, checkpoint()], TRITON_INTERPRET="1")


def without_a_compiler(logits, tokens, temperature):
    raise RuntimeError("Failed to find C compiler")


def without_the_temperature(logits, tokens, temperature):
    log_probs = logits.float().log_softmax(-1)
    return log_probs.gather(1, tokens[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(-1)


@pytest.mark.parametrize(
    ("kernel", "levels"),
    [
        (without_a_compiler, ["INFO"]),
        (without_the_temperature, ["WARNING"]),
        (lambda logits, tokens, temperature: without_the_temperature(logits.float() / temperature, tokens, 1), []),
    ],
)
def test_the_kernel_is_used_only_if_it_runs_and_agrees(kernel, levels, monkeypatch, caplog):
    monkeypatch.setattr(fused_head, "fused_scores", kernel)
    with fake_gpu():
        assert fused_head.fused_head_works.__wrapped__(torch.device("cuda"), torch.bfloat16) == (not levels)
    assert [record.levelname for record in caplog.records] == levels
