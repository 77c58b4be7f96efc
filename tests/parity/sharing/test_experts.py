"""A mixture of experts' router loss, which sharing must not change."""

import pytest
import torch

from open_r1.cli import main
from open_r1.modeling.prompt import Group
from open_r1.sharing.head import HeadSettings
from open_r1.sharing.scoring import score
from tests.support import plain, replies
from tests.support.launching import small_run
from tests.support.scoring import Scored
from tests.support.training import make_trainer, metrics, train

MOE = "qwen3_vl_moe"


@pytest.mark.parametrize("family", [MOE, "qwen3_5_moe"])
def test_a_shared_prompt_weighs_as_much_as_its_copies_do_in_transformers_own_loss(checkpoint, family):
    shared, unshared = (Scored(checkpoint(family), share) for share in (True, False))
    groups = [Group(own.prompt, [*own.completions, own.completions[0]]) for own in shared.groups]  # with repeats
    loss = score(shared.model, groups, shared.path, HeadSettings(), router_loss=True).router_loss
    losses = [score(unshared.model, [own], None, HeadSettings(), router_loss=True).router_loss for own in groups]
    counts = torch.tensor([len(own.completions) for own in groups])
    expected = (torch.stack(losses) * counts).sum() / counts.sum()
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    plain.assert_same_gradients(plain.gradients(shared.model), plain.gradients(unshared.model), tolerance=1e-3)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_grpo_adds_it_even_where_no_group_has_a_signal(checkpoint, tmp_path, checkpointing):
    def constant(completions, **columns):
        return [1.0] * len(completions)

    results = []
    for share in (True, False):
        flags = {"share_prompt": share, "gradient_checkpointing": checkpointing, "router_aux_loss_coef": 0.5, "beta": 0}
        results += train(make_trainer(checkpoint(MOE), tmp_path, rewards=constant, **flags))
        (log,) = metrics(tmp_path)
        assert log["loss"] == pytest.approx(0.5 * log["aux_loss"]) and log["aux_loss"] > 1
    moved = [{name: own for name, own in gradients.items() if own.any()} for gradients in results]
    plain.assert_same_gradients(*moved, tolerance=1e-3)


@pytest.mark.parametrize("command", [*replies.COMMANDS, "ppo"])
def test_the_other_trainers_add_it_too(checkpoint, tmp_path, command):
    given = [f"--model_name_or_path={checkpoint(MOE)}", f"--dataset_name={replies.write_rows(tmp_path / 'data')}"]
    given += [*small_run(command), "--max_steps=1", "--learning_rate=0", "--save_strategy=no"]
    given += ["--per_device_train_batch_size=2", "--gradient_accumulation_steps=2"]
    runs = {"without": "0", "shared": "0.5", "unshared": "0.5 --share_prompt=false"}
    for name, flags in runs.items():
        assert main([command, *given, f"--output_dir={tmp_path / name}", "--router_aux_loss_coef", *flags.split()]) == 0
    (without,), (shared,), (unshared,) = (metrics(tmp_path / name) for name in runs)
    assert shared["loss"] == pytest.approx(without["loss"] + 0.5 * shared["aux_loss"], rel=1e-4)
    assert (shared["loss"], shared["grad_norm"]) == pytest.approx((unshared["loss"], unshared["grad_norm"]), rel=1e-4)
    assert "aux_loss" not in without and shared["grad_norm"] != without["grad_norm"]


@pytest.mark.parametrize(
    ("command", "flags"), [("grpo", ""), ("grpo", "--share_prompt=false"), ("dpo", ""), ("ppo", "")]
)
def test_the_token_budget_does_not_change_it(checkpoint, tmp_path, command, flags):
    given = [f"--model_name_or_path={checkpoint(MOE)}", f"--dataset_name={replies.write_rows(tmp_path / 'data')}"]
    given += [*small_run(command), "--max_steps=1", "--save_strategy=no", "--per_device_train_batch_size=2"]
    given += ["--router_aux_loss_coef=50", "--learning_rate=0", *flags.split()]
    for budget in (4, 8192):
        assert main([command, *given, f"--output_dir={tmp_path / str(budget)}", f"--max_tokens_per_pass={budget}"]) == 0
    split, whole = (
        {name: value for name, value in metrics(tmp_path / budget)[0].items() if name.endswith(("loss", "grad_norm"))}
        for budget in ("4", "8192")
    )
    assert "aux_loss" in whole and split == pytest.approx(whole, rel=1e-4)
