"""What one pass hands to another: the prefill, and a frozen tower's features."""

import gc

import pytest
import torch
from peft import LoraConfig

from open_r1.modeling.adapters import DEFAULT_LORA_TARGETS
from open_r1.sharing.prefill import Prefill
from tests.support import data, plain
from tests.support.checkpoints import SHARED_FAMILIES, load
from tests.support.training import (
    completions,
    make_trainer,
    metrics,
    odd_rows_reward,
    perturb,
    record_calls,
    train,
    vision_tower,
)

EPOCHS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2, "optim": "sgd"}


def run(model, output_dir, **flags):
    """Each step's gradients, and how often the policy's and the reference's towers ran."""
    trainer = make_trainer(model, output_dir, data.dataset(data.ONE_IMAGE_EACH), **EPOCHS | flags)
    models = [trainer._policy.bare, *filter(None, [trainer.ref_model])]
    calls = [record_calls(vision_tower(own), lambda *_: 1) for own in models]
    return train(trainer), list(map(len, calls))


def assert_as_unshared(gradients, model, tmp_path, **flags):
    expected, _ = run(model, tmp_path / "plain", share_prompt=False, **flags)
    assert completions(tmp_path) == completions(tmp_path / "plain")
    for ours, theirs in zip(gradients, expected, strict=True):
        plain.assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("family", SHARED_FAMILIES)
def test_a_frozen_tower_sees_each_image_once_in_a_run(checkpoint, tmp_path, family):
    gradients, calls = run(checkpoint(family), tmp_path, freeze_vision=True, learning_rate=0.01)
    assert calls == [4, 0] and metrics(tmp_path)[1]["kl"] > 1e-5
    assert_as_unshared(gradients, checkpoint(family), tmp_path, freeze_vision=True, learning_rate=0.01)


@pytest.mark.parametrize(("size", "calls"), [(0, 8), (1.1e-6, 7)])
def test_the_feature_cache_stays_within_its_size(checkpoint, tmp_path, size, calls):
    """The images' features take 768, 1,024, 2,048 and 1,920 bytes."""
    assert run(checkpoint(), tmp_path, freeze_vision=True, vision_cache_gb=size)[1] == [calls, 0]


def test_a_reference_with_another_tower_computes_its_own_features(checkpoint, tmp_path, caplog):
    def policy():
        perturb(model := load(checkpoint())[0], 0.1)
        return model

    gradients, calls = run(policy(), tmp_path, freeze_vision=True, vision_cache_gb=1)
    assert calls[1] == 4 and "--vision_cache_gb has no effect" in caplog.text
    assert_as_unshared(gradients, policy(), tmp_path, freeze_vision=True)


@pytest.mark.parametrize(("targets", "is_frozen"), [(DEFAULT_LORA_TARGETS, True), (["qkv", "q_proj"], False)])
def test_lora_leaves_the_tower_frozen_unless_it_reaches_into_it(checkpoint, tmp_path, targets, is_frozen):
    options = {"peft_config": LoraConfig(target_modules=targets, init_lora_weights=False)}
    torch.manual_seed(0)
    gradients, calls = run(checkpoint(), tmp_path, trainer_options=options)
    assert (calls == [4]) == is_frozen
    torch.manual_seed(0)
    assert_as_unshared(gradients, checkpoint(), tmp_path, trainer_options=options)


def test_dropout_never_reaches_sampling(checkpoint, tmp_path):
    def samples(dropout):
        torch.manual_seed(0)
        adapter = LoraConfig(target_modules=DEFAULT_LORA_TARGETS, init_lora_weights=False, lora_dropout=dropout)
        train(make_trainer(checkpoint(), tmp_path, trainer_options={"peft_config": adapter}))
        return completions(tmp_path)

    assert samples(0.9) == samples(0.0)


def test_no_prefill_outlives_its_step_though_its_group_is_skipped(checkpoint, tmp_path):
    """Under checkpointing, a graph that gets no backward pass could hold on to itself."""
    flags = {"beta": 0.0, "gradient_checkpointing": True, "per_device_train_batch_size": 4}
    trainer = make_trainer(checkpoint(), tmp_path, rewards=odd_rows_reward, **flags)
    inputs = record_calls(trainer.model.get_decoder().layers[1], lambda args, _: weak_storage(args[0]))
    train(trainer)
    gc.collect()
    assert len(inputs) > 4 and all(own.expired() for own in inputs)
    assert not any(type(own) is Prefill for own in gc.get_objects())


def weak_storage(tensor):
    return torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
