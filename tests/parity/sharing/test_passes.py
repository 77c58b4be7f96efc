"""Splitting a batch by a token budget, and leaving out what has no gradient."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from open_r1.modeling.prompt import Group, Prompt
from open_r1.sharing.passes import shared_passes, unshared_passes, with_finishing_passes
from tests.support import data, plain
from tests.support.checkpoints import SHARED_FAMILIES, load
from tests.support.training import (
    completions,
    make_trainer,
    metrics,
    odd_rows_reward,
    perturb,
    record_calls,
    rollouts,
    train,
)

few_tokens = st.lists(st.integers(0, 1), min_size=1, max_size=5)
batches = st.lists(
    st.builds(
        Group,
        st.integers(1, 12).map(lambda length: Prompt(torch.zeros(length))),
        st.lists(few_tokens, min_size=1, max_size=6),
    ),
    min_size=1,
    max_size=4,
)


def pairs(groups):
    return [(group.prompt, completion) for group in groups for completion in group.completions]


@given(batches, st.integers(1, 40), st.lists(st.booleans(), min_size=24, max_size=24))
def test_shared_passes_hold_each_wanted_completion_once_within_the_budget(groups, budget, wanted):
    passes, everything = shared_passes(groups, budget, wanted), pairs(groups)
    assert sorted(row for own in passes for row in own.indexes) == [r for r in range(len(everything)) if wanted[r]]
    for own in passes:
        assert pairs(own.groups) == [everything[row] for row in own.indexes]
        distinct = [group.distinct() for group in own.groups]
        assert own.tokens == sum(len(g.prompt) + sum(map(len, g.completions)) for g in distinct)
        if own.tokens > budget:
            (alone,) = distinct
            assert len(alone.completions) == 1 or own.tokens - len(alone.prompt) <= budget // 2
    for group in groups:
        places = [place for place, own in enumerate(passes) if group.prompt in [g.prompt for g in own.groups]]
        assert all(later == earlier + 1 for earlier, later in itertools.pairwise(places))
        finishing = [own for own in with_finishing_passes(passes) if own.finishes is group.prompt]
        assert len(finishing) == (len(places) > 1)
        assert len(places) <= 1 or len(group.prompt) + sum(map(len, group.distinct().completions)) > budget


@given(batches, st.integers(1, 40))
def test_unshared_passes_count_every_copy_of_the_prompt(groups, budget):
    passes = unshared_passes(groups, budget)
    assert [pair for own in passes for pair in pairs(own.groups)] == pairs(groups)
    assert [row for own in passes for row in own.indexes] == list(range(len(pairs(groups))))
    for own in passes:
        (group,) = own.groups
        padded = len(own.indexes) * (len(group.prompt) + max(map(len, group.completions)))
        assert padded <= budget or len(own.indexes) == 1


def run(folder, output_dir, watch=lambda trainer: None, **flags):
    policy = load(folder)[0]
    perturb(policy, 0.1)
    defaults = {"per_device_train_batch_size": 4, "optim": "sgd", "learning_rate": 0.003}
    trainer = make_trainer(policy, output_dir, **defaults | flags)
    watch(trainer)
    return train(trainer)


def assert_same_runs(tmp_path, actual, expected):
    """The folders `a` and `b`, with their gradients."""
    assert completions(tmp_path / "a") == completions(tmp_path / "b")
    for ours, theirs, *logs in zip(actual, expected, metrics(tmp_path / "a"), metrics(tmp_path / "b"), strict=True):
        plain.assert_same_gradients(ours, theirs)
        of_the_machine = ("second", "time", "memory", "work_saved", "sampler/")
        shown = [{key: log[key] for key in log if not any(word in key for word in of_the_machine)} for log in logs]
        assert shown[0] == pytest.approx(shown[1], rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(
    "flags",
    [
        *({"loss_type": name} for name in ("grpo", "dapo", "bnpo", "vespo")),
        {"top_entropy_quantile": 0.5},
        {"entropy_coef": 0.5, "use_adaptive_entropy": True, "entropy_target": 9.0, "max_steps": 2},
        {"num_iterations": 2, "max_steps": 2, "epsilon": 0.02},
        {"mask_truncated_completions": True},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"share_prompt": False},
        {"reuse_prefill": False},
    ],
    ids=str,
)
def test_the_budget_changes_neither_gradients_nor_metrics(checkpoint, tmp_path, flags):
    split = run(checkpoint(), tmp_path / "a", max_tokens_per_pass=20, **flags)
    assert_same_runs(tmp_path, split, run(checkpoint(), tmp_path / "b", **flags))


@pytest.mark.parametrize("family", SHARED_FAMILIES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_split_group_computes_its_prompt_once(checkpoint, tmp_path, family, checkpointing):
    flags = {"per_device_train_batch_size": 1, "num_generations": 16, "generation_kwargs": {"min_new_tokens": 6}}
    flags |= {"gradient_checkpointing": checkpointing, "shuffle_dataset": False}
    trainer = make_trainer(checkpoint(family), tmp_path, max_tokens_per_pass=60, **flags)
    rows = record_calls(
        trainer.model.get_input_embeddings(), lambda args, _: (torch.is_grad_enabled(), args[0].numel())
    )
    (gradients,) = train(trainer)

    prompt, *pieces = [tokens for with_gradient, tokens in rows if with_gradient]
    assert prompt == rollouts(tmp_path)[0]["prompt_tokens"] and sum(pieces) == 16 * 6
    assert max(pieces) <= max(30, 60 - prompt)
    model, processor = load(checkpoint(family))
    model.double()  # in fp32, the reference's own rounding comes to 2e-4 of some towers' gradients
    plain.backpropagate_advantages(model, processor, data.rows(), rollouts(tmp_path))
    unread = {name: torch.zeros_like(own) for name, own in model.named_parameters() if own.grad is None}
    plain.assert_same_gradients(gradients, plain.gradients(model) | unread)  # LLaVA's tower has a last norm to spare


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"loss_type": "bnpo"},
        {"loss_type": "dapo", "max_tokens_per_pass": 20},
        {"num_iterations": 2, "max_steps": 2},
    ],
    ids=str,
)
def test_groups_with_no_signal_are_skipped_and_nothing_shows(checkpoint, tmp_path, flags):
    flags = {"beta": 0.0, "rewards": odd_rows_reward, "reuse_prefill": False, "temperature": 0.8} | flags
    seen = []

    def watch(trainer):
        count = lambda args, _: args[0].numel() * torch.is_grad_enabled()  # noqa: E731
        seen.append(record_calls(trainer.model.get_input_embeddings(), count))

    dataset = data.dataset(data.ONE_IMAGE_EACH)
    skipping = run(checkpoint(), tmp_path / "a", watch, dataset=dataset, **flags)
    everything = run(checkpoint(), tmp_path / "b", dataset=dataset, share_prompt=False, **flags)
    if "num_iterations" in flags:  # a skipped group's entropies stay those of the weights that sampled it
        plain.assert_same_gradients(skipping[1], everything[1])
    else:
        assert_same_runs(tmp_path, skipping, everything)
    with_signal = [record for record in rollouts(tmp_path / "a") if record["row"] % 2]
    needed = sum(record["prompt_tokens"] / 4 + len(record["completion_ids"]) for record in with_signal)
    if "max_tokens_per_pass" in flags:  # with no prefill kept, each piece of a split group computes its prompt
        for row in (1, 3):
            group = [record for record in with_signal if record["row"] == row]
            prompt = Prompt(torch.zeros(group[0]["prompt_tokens"]))
            pieces = shared_passes([Group(prompt, [record["completion_ids"] for record in group])], 20)
            needed += len(prompt) * (len(pieces) - 1)
    assert 0 < sum(seen[0]) <= needed * len(skipping)


def test_a_step_with_no_signal_at_all_is_still_a_step_of_the_optimizer(checkpoint, tmp_path):
    def weights(share):
        flags = {"per_device_train_batch_size": 1, "max_steps": 3, "shuffle_dataset": False, "learning_rate": 1e-3}
        dataset = data.dataset(data.ONE_IMAGE_EACH)
        trainer = make_trainer(
            checkpoint(), tmp_path, dataset, odd_rows_reward, beta=0.0, share_prompt=share, adam_epsilon=1e-3, **flags
        )
        assert [any(own.any() for own in step.values()) for step in train(trainer)] == [False, True, False]
        return trainer.model.state_dict()

    torch.testing.assert_close(weights(True), weights(False), rtol=0, atol=1e-6)


def test_equal_rewards_give_no_advantage_however_their_mean_rounds(checkpoint, tmp_path):
    def constant(completions, **_):
        return [1000.1] * len(completions)

    assert torch.full((7,), 1000.1).nanmean() != torch.tensor(1000.1)
    train(make_trainer(checkpoint(), tmp_path, rewards=constant, num_generations=7))
    assert {record["advantage"] for record in rollouts(tmp_path)} == {0}


@pytest.mark.parametrize("flags", [{"beta": 0.3}, {"beta": 0.0, "entropy_coef": 0.5}], ids=str)
def test_nothing_is_skipped_where_the_loss_has_another_term(checkpoint, tmp_path, flags):
    flags |= {"rewards": lambda completions, **_: [1.0] * len(completions)}
    (gradients,) = run(checkpoint(), tmp_path, **flags)
    assert all(own.any() for name, own in gradients.items() if name.endswith("proj.weight"))
