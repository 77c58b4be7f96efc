"""SFT, DPO and reward models, on real processes."""

import pytest

from tests.parity.trainer.test_supervised import start as start
from tests.parity.trainer.test_supervised import weights
from tests.support import data, plain, replies
from tests.support.checkpoints import load
from tests.support.launching import ONE_STEP, case, train_under
from tests.support.replies import COMMANDS
from tests.support.training import metrics


@pytest.mark.parametrize(
    ("engine", "command", "flags"),
    [
        *(case("zero3", command, "") for command in COMMANDS),
        *(case("fsdp2_full_shard", command, "--max_tokens_per_pass=2") for command in COMMANDS),
        case("ddp", "dpo", "--max_tokens_per_pass=50"),
        case("zero2", "sft", "--max_tokens_per_pass=50"),
    ],
)
def test_ranks_that_differ_take_the_plain_step_and_validate_each_row_once(
    start, checkpoint, tmp_path, engine, command, flags
):
    sizes = [[], [], [(84, 56)], [(56, 112), (60, 60)], [(90, 90)]]  # rank 0 has only text
    rows = replies.write_rows(tmp_path / "data", sizes)
    given = [*ONE_STEP, "--per_device_train_batch_size=2", "--per_device_eval_batch_size=2", *flags.split()]
    given += ["--eval_on_start", f"--eval_dataset_name={rows}", "--held_out_overlap=keep"]
    train_under(engine, start(command), rows, tmp_path / "run", *given, COMMAND=command)
    model, processor = replies.plain_model(command, checkpoint())
    replies.plain_loss(command, model, processor, sizes, load(checkpoint())[0], only=range(4)).backward()
    trained = weights(tmp_path / "run")
    update = {name: (before - trained[name]).detach() for name, before in model.named_parameters()}
    plain.assert_same_gradients(update, plain.gradients(model), tolerance=2e-3)
    expected = replies.plain_loss(command, model, processor, sizes, model).item()
    assert data.read_jsonl(tmp_path / "run/eval_metrics.jsonl")[0]["eval_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("engine", "command", "flags"),
    [
        case("ddp", "reward-model", '--gradient_checkpointing_kwargs={"use_reentrant":true}'),
        case("ddp", "reward-model", "--gradient_checkpointing=true"),
        case("zero3", "reward-model", "--bf16"),
        case("fsdp2_full_shard", "reward-model", "--bf16"),
        case("zero3", "dpo", ""),
        case("fsdp2_full_shard", "dpo", ""),
    ],
)
def test_lora_trains_on_two_processes_with_checkpointing(checkpoint, tmp_path, engine, command, flags):
    """Under DDP, a search for unused parameters would mark reentrantly checkpointed ones ready twice."""
    rows = replies.write_rows(tmp_path / "data")
    given = ["--use_peft", "--max_steps=4", "--per_device_train_batch_size=2", "--learning_rate=0.01", *flags.split()]
    train_under(engine, checkpoint(), rows, tmp_path / "run", *given, COMMAND=command)
    first, *_, last = metrics(tmp_path / "run")
    assert last["loss"] < first["loss"] - 0.1
    assert all(weight.any() for name, weight in weights(tmp_path / "run").items() if "lora_B" in name)
