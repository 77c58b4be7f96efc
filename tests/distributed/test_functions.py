"""The functions that change the algorithm, and a subclass's loss, on two processes under every engine."""

import pytest
import torch

from tests.support import algorithms, data, plain
from tests.support.checkpoints import load
from tests.support.launching import ONE_STEP, case, train_under
from tests.support.training import metrics, rollouts

FUNCTIONS = {"advantage": "shifted", "loss": "coupled_loss", "images": "inverted_odd_ones", "next_rows": "last_rows"}


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        case("ddp", ""),
        case("ddp", "--subclass"),
        case("zero2", ""),
        case("zero3", ""),
        case("zero3", "--subclass"),
        case("zero3", "--ulysses_size=2"),
        case("fsdp2_full_shard", ""),
        case("fsdp2_full_shard", "--subclass"),
    ],
)
def test_all_of_them_at_once_take_the_plain_gradient_step(checkpoint, tmp_path, engine, flags):
    """Rank 0 has text and few passes, and rank 1 images and many. The subclass doubles the loss."""
    sizes = [[(56, 56)], [(84, 56)], [(56, 112), (60, 60)], [], []]
    rows, run, factor = data.write_r1v_file(tmp_path / "data", sizes), tmp_path / "run", 1 + (flags == "--subclass")
    given = [f"--{flag}_func=tests.support.algorithms:{name}" for flag, name in FUNCTIONS.items()]
    given += [*ONE_STEP, "--max_steps=2", "--save_strategy=steps", "--save_steps=1", "--per_device_train_batch_size=2"]
    given += ["--beta=0", "--max_tokens_per_pass=12", "--reward_funcs", "tests.support.training:odd_rows_reward"]
    given += flags.replace("--subclass", "").split()
    train_under(engine, checkpoint(), rows, run, *given, LOSS_FACTOR=str(factor))
    records = [record for record in rollouts(run) if record["step"] == 1]
    assert [record["row"] for record in records[::4]] == [4, 3, 2, 1]
    rewards = torch.tensor([record["rewards"]["odd_rows_reward"] for record in records])
    assert [record["advantage"] for record in records] == pytest.approx(algorithms.shifted(rewards).tolist(), abs=1e-6)

    model, processor = load(checkpoint())
    seen, records = algorithms.with_inverted_images(data.r1v_rows(sizes), records)
    by_rank = [algorithms.plain_coupled_loss(model, processor, seen, part) for part in (records[:8], records[8:])]
    (loss := factor * sum(by_rank) / 2).backward()
    trained = dict(load(run / "checkpoint-1")[0].named_parameters())
    update = {name: (before - trained[name]).detach() for name, before in model.named_parameters()}
    plain.assert_same_gradients(update, plain.gradients(model), tolerance=1e-3)
    assert metrics(run)[0]["loss"] == pytest.approx(loss.item(), rel=1e-3) and len(metrics(run)) == 2
