"""Gated delta nets on the stand-in GPU, with a stand-in for `fla`'s kernel that has its rules about the inputs."""

import itertools
import sys
from types import SimpleNamespace

import pytest
import torch

from open_r1.sharing.layers import delta_kernels
from tests.support import plain
from tests.support.fake_gpu import fake_gpu
from tests.support.scoring import Scored

WITHOUT_FLA = "Gated delta nets run on transformers' torch form"


@pytest.fixture(autouse=True)
def unchecked_kernel(monkeypatch):
    monkeypatch.setattr(delta_kernels, "_verdicts", {})


def install_fla(monkeypatch, keeps_states=True):
    calls = []

    def chunk_gated_delta_rule(q, k, v, g, beta, initial_state, cu_seqlens, cu_seqlens_cpu, **options):
        assert len(q) == 1 and q.dtype == k.dtype == v.dtype == torch.bfloat16 and cu_seqlens.is_cuda
        assert len(initial_state) == len(cu_seqlens) - 1 and initial_state.dtype == g.dtype == torch.float32
        calls.append(len(initial_state))
        runs = itertools.starmap(slice, itertools.pairwise(cu_seqlens_cpu.tolist()))
        results = [
            delta_kernels.torch_form()(*(x[:, run] for x in (q, k, v, g, beta)), initial_state=state, **options)
            for run, state in zip(runs, (initial_state * keeps_states).split(1), strict=True)
        ]
        return torch.cat([output for output, _ in results], dim=1), torch.cat([state for _, state in results])

    kernels = SimpleNamespace(chunk_gated_delta_rule=chunk_gated_delta_rule)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", kernels)
    return calls


def gradients_on_device(folder):
    scored = Scored(folder, sizes=[[]] * 3)
    with fake_gpu() as gpu:
        scored.model.to("cuda")
        for _ in range(2):  # the first checks the kernels
            gpu.reset()
            with torch.autocast("cuda", torch.bfloat16):
                loss = scored.score().log_probs.sum()
        loss.backward()
        assert gpu.waits == 0, gpu.waited_at
        return {name: own.cpu() for name, own in plain.gradients(scored.model).items()}


def test_fla_takes_all_prefixes_in_one_call_and_all_suffixes_in_another(checkpoint, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)
    expected = gradients_on_device(checkpoint("qwen3_5"))
    assert caplog.text.count(WITHOUT_FLA) == 1 and 'pip install ".[fla]"' in caplog.text

    monkeypatch.setattr(delta_kernels, "_verdicts", {})
    calls = install_fla(monkeypatch)
    plain.assert_close_in_16_bits(gradients_on_device(checkpoint("qwen3_5")), expected, 0.05)
    assert calls[-4:] == [3, 9, 3, 9] and caplog.text.count(WITHOUT_FLA) == 1


def test_a_faulty_kernel_warns_once_and_is_not_used(checkpoint, monkeypatch, caplog):
    calls = install_fla(monkeypatch, keeps_states=False)
    gradients_on_device(checkpoint("qwen3_5"))
    assert len(calls) == 1 and caplog.text.count(WITHOUT_FLA) == 1 and "fla differs from it" in caplog.text
