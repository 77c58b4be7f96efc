"""What a step holds, and what happens to a batch that does not fit."""

import gc
from contextlib import contextmanager

import pytest
import torch

from open_r1.sampling.shared import BatchDecoder
from tests.support import data
from tests.support.checkpoints import TEXT_FAMILIES
from tests.support.decoding import FAMILIES, FELL_BACK, Policy, add_adapter, tokens
from tests.support.fake_gpu import fake_gpu
from tests.support.training import make_trainer
from tests.support.turns import Pictures, Player

SPLIT = "at once ran out of memory"


@contextmanager
def without_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def tensors_in_cycles():
    """The shapes of the tensors that only the collector would free."""
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        gc.collect()
        return [tuple(found.shape) for found in gc.garbage if type(found) in (torch.Tensor, torch.nn.Parameter)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_gives_all_its_memory_back_without_the_collector(checkpoint, family):
    policy = Policy(checkpoint(family))
    policy.prompts, sampler = policy.prompts[:1], policy.sampler("auto", max_new_tokens=3)
    add_adapter(policy.model)
    with fake_gpu() as gpu, torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        policy.model.to("cuda")
        policy.sample(sampler, 2)  # the first in a process imports code, which keeps frames
        with without_collector():
            held = gpu.memory.allocated
            policy.sample(sampler, 2)
            assert gpu.memory.allocated == held and gpu.calls["replay"]


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_so_does_a_batch_of_several_turns(checkpoint, family):
    player = Player(checkpoint(family), environment=Pictures, tokens=400, max_turns=2, max_turn_length=4)
    with fake_gpu() as gpu:
        player.model.to("cuda")
        player.play(2, decoding="auto")
        with without_collector():
            held = gpu.memory.allocated
            player.play(2, decoding="auto")
            assert gpu.memory.allocated == held and gpu.calls["replay"]


@pytest.mark.parametrize(
    "family", ["qwen3_5", *(pytest.param(one, marks=pytest.mark.slow) for one in FAMILIES if one != "qwen3_5")]
)
@pytest.mark.parametrize("flags", [{}, {"gradient_checkpointing": True, "max_tokens_per_pass": 20}], ids=str)
def test_no_tensor_of_a_training_step_waits_for_the_collector(checkpoint, tmp_path, family, flags):
    rows = data.dataset([[]] * 4 if family in TEXT_FAMILIES else data.MIXED_SIZES)
    trainer = make_trainer(checkpoint(family), tmp_path, rows, decoding="graph", max_steps=3, **flags)
    step, left = trainer.training_step, []

    def watched(*arguments):
        with without_collector():
            loss = step(*arguments)
            left.append(tensors_in_cycles())
        return loss

    trainer.training_step = watched
    trainer.train()
    assert left[1:] == [[], []]


def test_a_batch_whose_cache_does_not_fit_takes_fewer_slots_and_stays_recorded(checkpoint, monkeypatch, caplog):
    monkeypatch.setattr("open_r1.sampling.decoding.memory_budget", lambda device: 1e12)  # as if fragments were free
    policy, settings = Policy(checkpoint()), {"max_new_tokens": 30, "min_new_tokens": 20}
    expected = tokens(policy.sample(policy.sampler("eager", **settings), 16))
    with fake_gpu() as gpu, without_collector():
        policy.model.to("cuda")
        policy.sample(policy.sampler("auto", **settings), 16)
        gpu.memory.total = (gpu.memory.allocated + 3 * gpu.memory.peak) // 4
        sampler = policy.sampler("auto", **settings)
        held, start = [], BatchDecoder.__init__
        monkeypatch.setattr(BatchDecoder, "__init__", lambda *given: held.append(gpu.memory.allocated) or start(*given))
        for _ in range(2):
            gpu.reset()
            assert tokens(policy.sample(sampler, 16)) == expected and gpu.calls["replay"] > 40
        assert max(held) <= held[0] and sum(gpu.pool_users.values()) == 1  # what failed is gone, with its graphs' pool
    assert caplog.text.count(SPLIT) == len(held) - 2 > 0 and FELL_BACK not in caplog.text


def test_the_slots_follow_the_memory_that_is_free(checkpoint, caplog):
    policy, settings = Policy(checkpoint("llama")), {"max_new_tokens": 6, "min_new_tokens": 6}
    expected = tokens(policy.sample(policy.sampler("eager", **settings), 64))
    with fake_gpu() as gpu:
        policy.model.to("cuda")
        policy.sample(policy.sampler("auto", **settings), 64)
        replays, gpu.memory.total = gpu.calls["replay"], (gpu.memory.allocated + gpu.memory.peak) // 2
        assert tokens(policy.sample(policy.sampler("auto", **settings), 64)) == expected
        assert gpu.calls["replay"] > 3 * replays and FELL_BACK not in caplog.text


def test_one_completion_that_does_not_fit_is_tried_eagerly_and_then_raises(checkpoint, caplog):
    policy = Policy(checkpoint("llama"))
    with fake_gpu() as gpu:
        policy.model.to("cuda")
        gpu.memory.total = gpu.memory.allocated + 400_000
        with pytest.raises(torch.OutOfMemoryError):
            policy.sample(policy.sampler("auto", max_new_tokens=20_000), 2)
    assert caplog.text.count(FELL_BACK) == 1
