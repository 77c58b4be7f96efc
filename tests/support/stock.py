"""Training our GRPO trainer and stock TRL's on the same completions, and comparing all that they do."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import trl
from trl.trainer import grpo_trainer

from open_r1.trainer import Qwen2VLGRPOTrainer
from tests.support import data, plain
from tests.support.checkpoints import load
from tests.support.training import SMALL_RUN, completions, metrics, perturb, token_reward, train

# Both sides get a plain TRL config, so batch sizes count completions.
TWO_MICRO_BATCHES = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
ONE_MICRO_BATCH = {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 1}
MEANS_OF_MICRO_BATCHES = ("kl", "entropy")


class Replaying(trl.GRPOTrainer):
    """Stock TRL, given its completions."""

    def _generate_single_turn(self, prompt_ids, *args, **kwargs):
        return [next(self.replay) for _ in prompt_ids], None, None


def keeping_the_order():
    """TRL moves completions between micro-batches, which changes whatever is defined for each of those."""
    unmoved = lambda batch, order=None: batch  # noqa: E731
    return mock.patch.multiple(grpo_trainer, shuffle_sequence_dict=unmoved, permute_sequence_dict=unmoved)


def build(kind, folder, output_dir, sizes, rewards, peft_config=None, **flags):
    model, processor = load(folder)
    if issubclass(kind, Replaying):
        processor.tokenizer.padding_side = "left"  # stock TRL misplaces its modality markers otherwise
    perturb(model, 0.1)  # the reference is loaded from the folder, so it now differs
    args = trl.GRPOConfig(str(output_dir), use_cpu=True, bf16=False, **flags)
    torch.manual_seed(0)
    return kind(model, list(rewards), args, data.dataset(sizes), processing_class=processor, peft_config=peft_config)


def assert_same_steps(
    folder,
    tmp_path,
    sizes=data.ONE_IMAGE_EACH,
    rewards=(token_reward,),
    shuffles=False,
    subclass=lambda base: base,
    max_tokens_per_pass=None,
    **flags,
):
    """Compare each step's gradient and every metric that TRL logs. Returns our logs."""
    flags = SMALL_RUN | TWO_MICRO_BATCHES | {"beta": 0.3, "temperature": 0.8, "optim": "sgd"} | flags
    budget = {"max_tokens_per_pass": max_tokens_per_pass}
    with mock.patch.multiple(trl.GRPOConfig, create=True, **budget) if max_tokens_per_pass else nullcontext():
        ours = build(subclass(Qwen2VLGRPOTrainer), folder, tmp_path / "ours", sizes, rewards, **flags)
    our_gradients = train(ours)
    stock = build(subclass(Replaying), folder, tmp_path / "stock", sizes, rewards, **flags)
    stock.replay = iter(getattr(ours, "before_edits", None) or completions(tmp_path / "ours"))
    with nullcontext() if shuffles else keeping_the_order():
        stock_gradients = train(stock)

    assert len({len(ids) for ids in completions(tmp_path / "ours")}) > 2
    assert len(our_gradients) == flags["max_steps"]
    steps = zip(our_gradients, stock_gradients, metrics(tmp_path / "ours"), stock.state.log_history[:-1], strict=True)
    for our_gradient, stock_gradient, our_log, stock_log in steps:
        plain.assert_same_gradients(our_gradient, stock_gradient)
        assert stock_log.keys() <= our_log.keys()
        names = stock_log.keys() - {"step_time", *MEANS_OF_MICRO_BATCHES * shuffles}
        assert {n: our_log[n] for n in names} == pytest.approx({n: stock_log[n] for n in names}, rel=1e-3, abs=2e-6)
        assert flags["beta"] == 0 or stock_log["kl"] > 1e-3
    for column in ("completion", "rewards", "extra"):  # of the table that `log_completions` shows
        assert str(ours._logs[column].items() if column != "completion" else ours._logs[column]) == str(
            stock._logs[column].items() if column != "completion" else stock._logs[column]
        )
    assert list(ours._logs["advantages"]) == pytest.approx(list(stock._logs["advantages"]), abs=1e-4)
    return metrics(tmp_path / "ours")
