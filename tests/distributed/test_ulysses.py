"""Sequence parallelism on real processes."""

import pytest
import transformers

from open_r1.cli import main
from open_r1.sharing.ulysses import check_ulysses_size
from open_r1.utils.errors import UsageError
from tests.support import data, plain
from tests.support.checkpoints import VIDEO_FAMILIES, load
from tests.support.launching import ONE_STEP, SHARDED, case, train_under
from tests.support.training import metrics, rollouts
from tests.support.videos import write_mixed_rows


@pytest.mark.parametrize(
    ("engine", "family", "flags"),
    [
        case("zero3", "qwen2_5_vl", "--ulysses_size=2"),
        case("fsdp2_full_shard", "qwen3_vl", "--ulysses_size=2 --max_tokens_per_pass=12"),
        case("ddp", "qwen2_vl", "--ulysses_size=2 --gradient_checkpointing=false --beta=0"),
        case("zero2", "qwen3_vl", "--ulysses_size=2 --freeze_vision"),
        case("ddp", "gemma3", "--ulysses_size=2"),
        case("zero3", "gemma4", "--ulysses_size=2"),
        case("zero3", "llava_onevision", "--ulysses_size=2"),
        case("fsdp2_full_shard", "internvl", "--ulysses_size=2"),
        case("ddp", "smolvlm", "--ulysses_size=2"),
        # Four processes: two teams; then one, with more ranks than the model has key heads.
        case("fsdp2_hybrid_shard", "qwen2_vl", "--ulysses_size=2 --gradient_accumulation_steps=1"),
        case("fsdp2_hybrid_shard", "qwen2_vl", "--ulysses_size=4 --gradient_accumulation_steps=1"),
        case("zero3", "qwen3_vl", SHARDED),  # no team: ranks with text, images and clips stay in step
    ],
)
def test_a_split_step_is_the_plain_gradient_step(checkpoint, tmp_path, engine, family, flags):
    """Rank 0's completions are one token long, so in its rows one rank has no token to score."""
    if family in VIDEO_FAMILIES:
        file, rows = write_mixed_rows(tmp_path / "data", 32 if family == "qwen3_vl" else 28)
    else:
        file, rows = data.write_r1v_file(tmp_path / "data", data.MIXED_SIZES), data.r1v_rows(data.MIXED_SIZES)
    given = [*ONE_STEP, "--gradient_accumulation_steps=2", "--max_frames=6", *flags.split()]
    _, err = train_under(engine, checkpoint(family), file, tmp_path / "run", *given, FAULT="ends_at_once:1:0")
    assert ("each split over" in err) == ("ulysses" in flags) and metrics(tmp_path / "run")[0].get("kl", 0) < 1e-9

    model, processor = load(checkpoint(family))
    plain.backpropagate_advantages(model, processor, rows, rollouts(tmp_path / "run"))
    trained = dict(load(tmp_path / "run")[0].named_parameters())
    expected = {n: g for n, g in plain.gradients(model).items() if not ("freeze" in flags and "visual" in n)}
    update = {name: (model.get_parameter(name) - trained[name]).detach() for name in expected}
    plain.assert_same_gradients(update, expected, tolerance=1e-3)


@pytest.mark.parametrize(
    ("engine", "command", "family", "flags"),
    [
        case("fsdp2_full_shard", "grpo", "qwen3_vl_moe", "--router_aux_loss_coef=0.5 --entropy_coef=0.1"),
        case("zero3", "ppo", "qwen2_vl", ""),
        case("ddp", "dpo", "qwen2_vl", "--use_peft --lora_dropout=0 --max_tokens_per_pass=6"),
        case("ddp", "sft", "qwen2_vl", "--bf16"),
        case("zero3", "reward-model", "qwen2_vl", ""),
    ],
)
def test_every_trainer_logs_the_same_with_and_without(checkpoint, tmp_path, engine, command, family, flags):
    rows = data.write_r1v_file(tmp_path / "data", data.MIXED_SIZES, lambda row: {"chosen": "yes", "rejected": "not so"})
    given = ["--max_steps=2", "--per_device_train_batch_size=2", "--learning_rate=1e-4", "--save_strategy=no"]
    given += [*flags.split(), "--do_eval", f"--eval_dataset_name={rows}", "--held_out_overlap=keep"]
    logs = []
    for size in (1, 2):
        run = tmp_path / f"run{size}"
        train_under(engine, checkpoint(family), rows, run, *given, f"--ulysses_size={size}", COMMAND=command)
        timed = ("second", "time", "memory", "work_saved")
        records = metrics(run) + data.read_jsonl(run / "eval_metrics.jsonl")
        logs.append([{k: v for k, v in own.items() if not any(word in k for word in timed)} for own in records])
    for whole, split in zip(*logs, strict=True):
        assert split == pytest.approx(whole, rel=0.05 if "bf16" in flags else 1e-3, abs=1e-5)


@pytest.mark.parametrize(("size", "processes", "works"), [(8, 8, "1, 2, 4"), (3, 4, "1, 2, 4"), (0, 6, "1, 2, 3, 6")])
def test_a_size_that_does_not_divide_is_refused_with_those_that_do(size, processes, works):
    with pytest.raises(UsageError, match=rf"12 attention heads \(as 1, 2, 3, 4, 6, 12 do\).* use one of {works}\.$"):
        check_ulysses_size(size, transformers.Qwen2Config(num_attention_heads=12, hidden_size=96), processes)


def test_one_process_cannot_split(checkpoint, tmp_path, capsys, no_weights_load):
    given = [f"--model_name_or_path={checkpoint()}", f"--dataset_name={data.write_r1v_file(tmp_path, [[]])}"]
    assert main(["grpo", *given, f"--output_dir={tmp_path}/run", "--ulysses_size=2"]) == 2
    assert "--ulysses_size 2 must divide" in capsys.readouterr().err
