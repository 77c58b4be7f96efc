"""Models that rest on the CPU. Without a GPU, ordinary memory stands in for pinned memory."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from open_r1.modeling.parameters import pin, visiting
from open_r1.rewards.model import RewardModel
from tests.support.training import make_trainer, metrics

GPU = torch.device("cuda")


@pytest.fixture
def pinned(monkeypatch):
    """The blocks that were pinned, and how many may be."""
    memory, empty = SimpleNamespace(blocks=[], most=100), torch.empty

    def allocate(*size, pin_memory=False, **options):
        if pin_memory and len(memory.blocks) == memory.most:
            raise RuntimeError("CUDA error: out of memory")
        block = empty(*size, **options)
        memory.blocks += [block] * pin_memory
        return block

    monkeypatch.setattr(torch, "empty", allocate)
    memory.holds = lambda tensor: tensor.untyped_storage().data_ptr() in {block.data_ptr() for block in memory.blocks}
    return memory


def awkward_model():
    """Its weights are just over a power of two in size, and its tensors have several types."""
    return nn.Sequential(nn.BatchNorm1d(129), *(nn.Linear(129, 129) for _ in range(20)), nn.Linear(129, 3).bfloat16())


def test_pinning_keeps_the_weights_and_wastes_little(pinned):
    model = awkward_model()
    before = copy.deepcopy(model.state_dict())
    pin(model, torch.device("cpu"))
    assert not pinned.blocks
    pin(model, GPU)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(map(pinned.holds, model.state_dict().values()))
    assert all(len(block).bit_count() == 1 for block in pinned.blocks)
    assert sum(map(len, pinned.blocks)) < 1.25 * sum(tensor.nbytes for tensor in before.values())


@pytest.mark.parametrize(("processes", "blocks", "said"), [(1, 1, "out of memory"), (10**9, 0, "over half")])
def test_a_failure_to_pin_leaves_a_whole_model_and_one_warning(pinned, monkeypatch, caplog, processes, blocks, said):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    model, pinned.most = awkward_model(), 1
    before = copy.deepcopy(model.state_dict())
    pin(model, GPU)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert len(pinned.blocks) == blocks and len(caplog.messages) == 1 and said in caplog.text


def test_the_reference_stays_pinned_as_it_follows_the_policy_and_resumes(checkpoint, tmp_path, pinned, monkeypatch):
    monkeypatch.setattr("open_r1.rl.reference.pin", lambda model, device: pin(model, GPU))
    flags = {"sync_ref_model": True, "ref_model_sync_steps": 1, "learning_rate": 0.01, "max_steps": 2}
    flags |= {"save_strategy": "steps", "save_steps": 1, "use_cpu": True}
    straight = make_trainer(checkpoint(), tmp_path / "straight", **flags)
    start, blocks = copy.deepcopy(straight.ref_model.state_dict()), len(pinned.blocks)
    straight.train()
    assert len(pinned.blocks) == blocks
    assert not torch.equal(straight.ref_model.lm_head.weight, start["lm_head.weight"])

    resumed = make_trainer(checkpoint(), tmp_path / "resumed", **flags)
    resumed.train(str(tmp_path / "straight" / "checkpoint-1"))
    assert all(pinned.holds(weight) for trainer in (straight, resumed) for weight in trainer.ref_model.parameters())
    torch.testing.assert_close(resumed.ref_model.state_dict(), straight.ref_model.state_dict())
    assert metrics(tmp_path / "resumed")[-1]["kl"] == pytest.approx(metrics(tmp_path / "straight")[-1]["kl"])


def test_a_reward_model_is_pinned_as_it_loads(reward_model, pinned):
    reward = RewardModel(reward_model())
    reward._device = GPU
    assert all(map(pinned.holds, reward.model.parameters()))


@pytest.mark.gpu
def test_a_pinned_model_visits_a_gpu_without_a_wait():
    model, inputs = nn.Linear(64, 64), torch.randn(4, 64)
    expected, on_gpu = model(inputs), inputs.to(GPU)
    pin(model, GPU)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with visiting(model, GPU):
            outputs = model(on_gpu)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.is_pinned() for parameter in model.parameters())
    torch.testing.assert_close(outputs.cpu(), expected, rtol=1e-2, atol=1e-2)
