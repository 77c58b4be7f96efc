"""Our loss against stock TRL's on made-up scores, with no model: every loss type with every option."""

import itertools
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import trl
from accelerate import Accelerator

from open_r1.rl.context import BatchSizes
from open_r1.rl.losses import LossSettings
from open_r1.rl.objective import EntropyBonus, Objective
from open_r1.rl.types import LossInputs
from open_r1.sharing.scoring import Scores
from tests.support.step import step_context

LOSS_TYPES = ("grpo", "dapo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo")
VLLM_MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
OPTIONS = [
    {},
    {"beta": 0.0, "epsilon_low": 0.05, "epsilon_high": 1.1, "delta": 1.3},
    {"importance_sampling_level": "sequence", "epsilon_low": 0.02, "epsilon_high": 0.03},
    {"use_bias_correction_kl": True, "off_policy_mask_threshold": 0.01},
    {"top_entropy_quantile": 0.4, "entropy_coef": 0.3},
    {"router_aux_loss_coef": 0.7, "sapo_temperature_neg": 4.0, "vespo_k_pos": 0.5, "vespo_lambda_neg": 0.0},
    *({"vllm_importance_sampling_mode": mode, "off_policy_mask_threshold": 0.1} for mode in VLLM_MODES),
]


def trainer_with(options):
    """What TRL's loss reads of a trainer."""
    settings = vars(LossSettings(beta=0.3, max_completion_length=9, vllm_importance_sampling_correction=True))
    settings |= {"vllm_importance_sampling_clip_min": 0.7, "vllm_importance_sampling_clip_max": 1.5}
    settings |= {"entropy_coef": 0.0, "use_adaptive_entropy": False, "steps_per_generation": 4} | options
    trainer = SimpleNamespace(
        **settings,
        args=SimpleNamespace(**settings),
        accelerator=Accelerator(cpu=True),
        model=torch.nn.Module(),
        current_gradient_accumulation_steps=2,
        aux_loss_enabled="router_aux_loss_coef" in options,
        use_vllm="vllm_importance_sampling_mode" in options,
        _entropy_bonus_enabled="entropy_coef" in options,
        _metrics={"train": defaultdict(list)},
        get_off_policy_mask=trl.GRPOTrainer.get_off_policy_mask,
        get_gamma_weights=trl.GRPOTrainer.get_gamma_weights,
    )
    trainer.get_high_entropy_mask = partial(trl.GRPOTrainer.get_high_entropy_mask, trainer)
    return trainer


@pytest.mark.parametrize("by_token", [False, True], ids=["one advantage", "advantages by token"])
@pytest.mark.parametrize(("loss_type", "options"), list(itertools.product(LOSS_TYPES, OPTIONS)), ids=str)
def test_the_loss_its_gradient_and_its_metrics_are_trls(loss_type, options, by_token):
    mask = torch.arange(7) < torch.tensor([[7], [1], [4], [0], [6], [3]])
    old, reference, sampler = (-1 + 0.3 * torch.randn(6, 7) for _ in range(3))
    sampler[0, 2] = torch.nan  # vLLM gave none
    advantages = torch.randn(6, 7 if by_token else 1) * (torch.arange(6) != 2).unsqueeze(1)
    log_probs, entropies, router_loss = leaves = old + 0.3 * torch.randn(6, 7), torch.rand(6, 7), torch.rand(())
    for leaf in leaves:
        leaf.requires_grad_()
    trainer = trainer_with(options | {"loss_type": loss_type})
    sampler = sampler if trainer.use_vllm else None

    settings = LossSettings(**{name: getattr(trainer, name) for name in vars(LossSettings())})
    context = step_context(BatchSizes(2, 2, 6, 2, trainer.steps_per_generation, 1), settings, accumulation_steps=2)
    objective = Objective(context, entropy_bonus=EntropyBonus(trainer.entropy_coef))
    inputs = LossInputs(mask, advantages, mask, torch.ones(6, 1, dtype=torch.bool), old, reference, None, sampler, 50)
    scores = Scores.blank(mask)._replace(log_probs=log_probs, entropies=entropies, router_loss=router_loss)
    logged = objective.metrics(inputs, ours := objective(inputs, scores))

    trainer._get_per_token_logps_and_entropies = lambda *inputs, **options: leaves
    batch = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask.long())
    batch |= {"advantages": advantages, "old_per_token_logps": old, "ref_per_token_logps": reference}
    batch |= {"num_items_in_batch": torch.tensor(50)} | (
        {"sampling_per_token_logps": sampler} if trainer.use_vllm else {}
    )
    theirs = trl.GRPOTrainer._compute_loss(trainer, None, batch)

    gradients = [torch.autograd.grad(loss, leaves, materialize_grads=True) for loss in (ours.total, theirs)]
    torch.testing.assert_close((ours.total, gradients[0]), (theirs, gradients[1]), rtol=1e-4, atol=1e-6)
    assert gradients[0][0].any()
    if "top_entropy_quantile" not in options:  # the others are trained pass by pass, with the rest unknown
        assert objective.is_separable
        is_here = (torch.arange(6) < 2).unsqueeze(1)
        alone = objective(inputs, scores._replace(log_probs=log_probs * is_here, entropies=entropies * is_here))
        torch.testing.assert_close(torch.autograd.grad(alone.total, log_probs)[0], gradients[0][0] * is_here)
    expected = {name: value for name, (value,) in trainer._metrics["train"].items()}
    assert {name: logged[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)
