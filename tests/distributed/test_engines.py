"""Real processes over gloo, under DDP, DeepSpeed and FSDP2."""

import json
import math
import shutil

import peft
import pytest
import torch
import transformers

from open_r1.cli import main
from tests.support import data, plain
from tests.support.checkpoints import load
from tests.support.decoding import FELL_BACK
from tests.support.jobs import FOUR_STEPS
from tests.support.launching import ONE_STEP, SHARDED, case, needs_deepspeed, reports, torchrun, train_under
from tests.support.published import PUBLISHED
from tests.support.training import metrics, rollouts

# The first step has a learning rate of 0 and leaves no momentum, so the weights show the second one's gradient.
SECOND_STEP = "--max_steps=2 --warmup_steps=1 --adam_beta1=0"


def assert_prefetches_after_one_pass(engine, run):
    """ZeRO-3 records its trace in the first micro-batch. Sampling, validation and the reference must leave it alone."""
    for report in reports(run) if engine.startswith("zero3") else ():
        assert len(report["prefetching"]) > 1 and all(report["prefetching"][1:])


@pytest.mark.parametrize(
    ("engine", "family", "flags"),
    [
        case("ddp", "qwen2_vl", "", slow=False),
        case("zero3", "qwen2_vl", SECOND_STEP, slow=False),
        case("fsdp2_full_shard", "qwen2_vl", "", slow=False),
        case("zero1_no_optimizer", "qwen2_vl", ""),
        case("zero2", "qwen2_vl", ""),
        case("zero3_offload", "qwen2_vl", ""),
        case("fsdp2_offload", "qwen2_5_vl", ""),
        case("fsdp2_hybrid_shard", "qwen2_vl", "--gradient_accumulation_steps=1"),
        case("zero1_no_optimizer", "qwen2_vl", "--bf16"),
        case("zero2", "qwen2_vl", "--bf16"),
        case("zero3", "qwen2_vl", "--bf16"),
        case("fsdp2_full_shard", "qwen2_vl", "--bf16"),
        case("zero3", "qwen3_vl", f"{SHARDED} --logit_computation_mini_batch_size=1"),
        case("fsdp2_full_shard", "qwen3_vl", f"{SHARDED} --gradient_checkpointing=false"),
        case("zero3", "idefics3", "--gradient_checkpointing=false"),
        *(case("zero3", family, SECOND_STEP) for family in PUBLISHED),
        *(case("fsdp2_full_shard", family, "") for family in ("qwen3_5", "gemma4")),
        case("zero3", "qwen3_5", SHARDED),
        case("ddp", "gemma4", ""),
        case("zero3", "qwen2_5_vl", "--share_prompt=false"),
        case("fsdp2_full_shard", "idefics3", "--share_prompt=false"),
    ],
)
def test_ranks_that_differ_take_the_plain_gradient_step(checkpoint, tmp_path, engine, family, flags):
    """Rank 0 has only text, and its completions end at once. Rank 1 has several images, and one is unreadable."""
    sizes = [[], [], [(84, 56)], [(56, 112), (60, 60)], [(90, 90)]]  # the last is left over
    sizes = [*data.ONE_IMAGE_EACH, sizes[-1]] if "share_prompt" in flags else sizes
    rows = data.write_r1v_file(tmp_path / "data", sizes)
    data.damage(tmp_path / "data" / "2-0.png")
    given = [*ONE_STEP, "--gradient_accumulation_steps=2", *flags.split()]
    given += ["--router_aux_loss_coef=0"] * (family == "qwen3_5_moe")
    given += ["--decoding=graph"] * (flags in ("", SECOND_STEP))  # as on a GPU
    _, err = train_under(engine, checkpoint(family), rows, tmp_path / "run", *given, FAULT="ends_at_once:1:0")
    assert FELL_BACK not in err
    records = [record for record in rollouts(tmp_path / "run") if record["step"] == 1 + (flags == SECOND_STEP)]
    assert sorted(record["row"] for record in records) == sorted([0, 1, 3, 3] * 4) and "Skipping row 2" in err
    assert (
        {len(r["completion_ids"]) for r in records if r["row"] == 0}
        == {1}
        != {len(r["completion_ids"]) for r in records}
    )
    assert metrics(tmp_path / "run")[0]["kl"] < 1e-9  # the reference computes as the policy does
    assert ("it is slow" in err) == (SHARDED in flags)
    assert_prefetches_after_one_pass(engine, tmp_path / "run")

    model, processor = load(checkpoint(family))
    plain.backpropagate_advantages(model, processor, data.r1v_rows(sizes), records)
    trained = dict(load(tmp_path / "run")[0].named_parameters())
    update = {name: (before - trained[name]).detach() for name, before in model.named_parameters()}
    if "bf16" in flags:
        plain.assert_close_in_16_bits(update, plain.gradients(model), 0.3)
    else:
        unused = {name: torch.zeros_like(own) for name, own in update.items() if "audio" in name}
        plain.assert_same_gradients(update, plain.gradients(model) | unused, tolerance=1e-3)


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        case("ddp", ""),
        case("zero3", "--freeze_vision --dynamic_sampling --dynamic_sampling_rounds=1"),
        case("ddp", "--gradient_checkpointing=false --dynamic_sampling --dynamic_sampling_rounds=1"),
        case("zero2", "--gradient_checkpointing=false"),
        case("zero3", ""),
        case("zero3", "--freeze_vision --beta=0.04"),
        case("zero3", f"--freeze_vision {SHARDED}"),
        case("fsdp2_full_shard", "--gradient_checkpointing=false"),
        case("fsdp2_full_shard", "--freeze_vision --beta=0.04"),
    ],
)
def test_ranks_with_unequal_work_take_the_plain_gradient_step(checkpoint, tmp_path, engine, flags):
    """Rank 0 has the rows with no signal, and rank 1 splits its groups. The second step shows that none fell behind."""
    sizes = [[(84, 56)], [(56, 112), (60, 60)], [], [], [(60, 60)], [(90, 90)], [(84, 56)], [(56, 56)]]
    rows, run = data.write_r1v_file(tmp_path / "data", sizes), tmp_path / "run"
    given = [*ONE_STEP, "--gradient_accumulation_steps=2", "--max_steps=2", "--save_strategy=steps", "--save_steps=1"]
    given += ["--beta=0", "--max_tokens_per_pass=12", "--reward_funcs", "tests.support.training:odd_rows_reward"]
    train_under(engine, checkpoint(), rows, run, *given, *flags.split())
    records = [record for record in rollouts(run) if record["step"] == 1 and "left_out" not in record]
    assert len(records) == 16 and len(metrics(run)) == 2
    assert any("left_out" in record for record in rollouts(run)) == ("dynamic" in flags)
    assert_prefetches_after_one_pass(engine, run)

    model, processor = load(checkpoint())
    plain.backpropagate_advantages(model, processor, data.r1v_rows(sizes), records)
    trained = dict(load(run / "checkpoint-1")[0].named_parameters())
    expected = {n: g for n, g in plain.gradients(model).items() if not ("freeze" in flags and "visual" in n)}
    update = {name: (model.get_parameter(name) - trained[name]).detach() for name in expected}
    plain.assert_same_gradients(update, expected, tolerance=1e-3)


@pytest.mark.slow
def test_ranks_draw_different_samples_and_groups_do_not_mix(checkpoint, tmp_path):
    records = [{"problem": "The same", "solution": f"<answer> {row} </answer>"} for row in range(4)]
    rows = data.write_jsonl(tmp_path / "rows.jsonl", records)
    flags = [*ONE_STEP, "--gradient_accumulation_steps=2", "--reward_funcs", "tests.support.training:row_reward"]
    train_under("ddp", checkpoint(), rows, tmp_path / "run", *flags)
    records = rollouts(tmp_path / "run")
    assert all(record["rewards"] == {"row_reward": record["row"]} and record["advantage"] == 0 for record in records)
    by_row = {row: str([r["completion_ids"] for r in records if r["row"] == row]) for row in range(4)}
    assert len(records) == 16 and len(set(by_row.values())) == 4


@pytest.mark.parametrize("engine", [case("ddp"), case("zero2"), case("zero3"), case("fsdp2_full_shard")])
def test_the_reference_follows_the_policy_a_nan_is_skipped_and_validation_equals_eval(checkpoint, tmp_path, engine):
    sizes = [*data.MIXED_SIZES, []]
    rows, run = data.write_r1v_file(tmp_path / "data", sizes), tmp_path / "run"
    flags = ["--max_steps=3", "--save_steps=1", "--learning_rate=0.01", "--lr_scheduler_type=constant"]
    flags += ["--sync_ref_model", "--ref_model_sync_steps=1", "--ref_model_mixup_alpha=0.25"]
    flags += [
        "--eval_strategy=steps",
        "--eval_steps=1",
        "--eval_dataset_name",
        rows,
        "--held_out_overlap=keep",
        "--per_device_eval_batch_size=2",
    ]
    _, err = train_under(engine, checkpoint(), rows, run, *flags, FAULT="nan:2:1")
    assert_prefetches_after_one_pass(engine, run)

    (reference, processor), (first, _), (second, _) = map(
        load, (checkpoint(), run / "checkpoint-1", run / "checkpoint-2")
    )
    with torch.no_grad():
        for ours, theirs in zip(reference.parameters(), first.parameters(), strict=True):
            ours.copy_(0.75 * ours + 0.25 * theirs)
        gaps = [
            plain.log_probs(reference, *asked)[0] - plain.log_probs(first, *asked)[0]
            for r in rollouts(run)
            if r["step"] == 2 and (asked := (processor, data.r1v_rows(sizes)[r["row"]], r["completion_ids"]))
        ]
    gaps = torch.cat(gaps)
    assert metrics(run)[1]["kl"] == pytest.approx((gaps.exp() - gaps - 1).mean().item(), rel=1e-3)

    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)
    assert [record["skipped_update_ratio"] for record in metrics(run)] == [0, 1, 0] and "Step 2 has a non-finite" in err
    assert metrics(run)[2]["learning_rate"] == metrics(run)[1]["learning_rate"]  # the schedule counts real updates
    assert math.isfinite(metrics(run)[2]["grad_norm"]) and all(p.isfinite().all() for p in load(run)[0].parameters())

    given = [f"--model_name_or_path={run}", f"--dataset_name={rows}", f"--output_dir={tmp_path}"]
    assert main(["eval", *given, "--reward_funcs", "accuracy", "tests.support.training:token_reward"]) == 0
    validated = data.read_jsonl(run / "validation" / "step-3" / "predictions.jsonl")
    assert len(validated) == 5 and validated == data.read_jsonl(tmp_path / "predictions.jsonl")


@pytest.mark.parametrize("engine", [case("ddp"), case("zero3"), case("fsdp2_full_shard")])
def test_lora_with_checkpointing_takes_the_plain_gradient_step(checkpoint, tmp_path, engine):
    rows, run = data.write_r1v_file(tmp_path / "data", data.MIXED_SIZES), tmp_path / "run"
    flags = ["--use_peft", "--lora_dropout=0", "--gradient_checkpointing", "--gradient_accumulation_steps=2"]
    train_under(engine, checkpoint(), rows, run, *ONE_STEP, *flags)
    base, processor = load(checkpoint())
    model = peft.PeftModel.from_pretrained(base, run, is_trainable=True)
    # B starts at zero, so the first step leaves A as it was, and moves B by its gradient.
    update = {name: -p.detach().clone() for name, p in model.named_parameters() if "lora_B" in name}
    for name in update:
        model.get_parameter(name).data.zero_()
    plain.backpropagate_advantages(model, processor, data.r1v_rows(data.MIXED_SIZES), rollouts(run))
    plain.assert_same_gradients(update, {name: model.get_parameter(name).grad for name in update}, tolerance=1e-3)
    assert all(report["reference_sharded"] is None for report in reports(run))
    assert_prefetches_after_one_pass(engine, run)


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        case("fsdp2_full_shard", "--pure_bf16"),
        case("fsdp2_full_shard", "--use_peft --bf16 --dtype=bfloat16"),
        case("zero3", "--use_peft --bf16 --dtype=bfloat16"),
        case("ddp", "--use_peft --load_in_4bit"),
        case("zero2", "--optim=adamw_bnb_8bit --freeze_vision"),
    ],
)
def test_ways_to_save_memory_work_on_two_ranks(checkpoint, tmp_path, engine, flags):
    if "bit" in flags:
        pytest.importorskip("bitsandbytes")
    rows, run = data.write_r1v_file(tmp_path / "data", data.MIXED_SIZES), tmp_path / "run"
    train_under(engine, checkpoint(), rows, run, "--max_steps=2", "--learning_rate=0.01", *flags.split())
    assert (
        all(record["grad_norm"] > 0 for record in metrics(run)) and metrics(run)[1]["kl"] > metrics(run)[0]["kl"] + 1e-4
    )


@pytest.mark.parametrize("engine", [case("zero3"), case("fsdp2_full_shard")])
def test_no_rank_holds_the_whole_model_while_loading(checkpoint, tmp_path, engine):
    config = transformers.AutoConfig.from_pretrained(checkpoint())
    text = config.text_config
    text.intermediate_size, text.num_hidden_layers, text.layer_types = 60_000, 16, ["full_attention"] * 16
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder := shutil.copytree(checkpoint(), tmp_path / "large"))
    rows = data.write_r1v_file(tmp_path / "data", [[], []])
    # The threshold makes glibc return freed tensors to the system at once.
    train_under(
        engine,
        folder,
        rows,
        tmp_path / "run",
        "--max_steps=1",
        "--beta=0",
        "--save_strategy=no",
        MALLOC_MMAP_THRESHOLD_="65536",
    )
    assert all(report["loading_bytes"] < 0.85 * 4 * model.num_parameters() for report in reports(tmp_path / "run"))


@pytest.mark.parametrize("file", sorted((data.ROOT / "local_scripts").glob("zero*.json")), ids=lambda file: file.stem)
def test_deepspeed_configs_leave_everything_to_the_flags(file):
    config = json.loads(file.read_text())
    assert config.pop("zero_optimization")["stage"] == int(file.name[4])
    assert config.pop("data_types")["grad_accum_dtype"] == config.pop("communication_data_type") == "fp32"
    assert not config.pop("zero_force_ds_cpu_optimizer", False)  # that optimizer would replace --optim
    assert all(value in ("auto", {"enabled": "auto"}) for value in config.values())


@pytest.mark.slow
@needs_deepspeed
def test_zero_sums_gradients_in_fp32():
    assert "SUMS [1.125, 1.125, 1.125, 1.125]" in torchrun("tests/support/zero_sums.py")[0]


@pytest.mark.parametrize("engine", [case(name) for name in ("zero1_no_optimizer", "zero2", "zero3")])
def test_a_checkpoint_that_summed_in_bf16_resumes_under_the_shipped_config(job, tmp_path, engine):
    """Under ZeRO-1, DeepSpeed then takes another optimizer class."""
    flags = [*FOUR_STEPS, "--per_device_train_batch_size=1", "--bf16", "--max_steps=3", "--adam_epsilon=1e-8"]
    in_bf16 = {"data_types": {}, "communication_data_type": "bf16"}
    train_under(engine, job.model, job.rows, job.folder, *flags, engine_settings=in_bf16, COMMAND="sft")
    resume = f"--resume_from_checkpoint={job.folder}/checkpoint-2"
    train_under(engine, job.model, job.rows, tmp_path / "resumed", *flags, resume, COMMAND="sft")
    before, straight, resumed = (
        load(folder)[0].state_dict() for folder in (job.folder / "checkpoint-2", job.folder, tmp_path / "resumed")
    )
    updates = ({name: after[name] - before[name] for name in before} for after in (resumed, straight))
    assert plain.overall_error(*updates) < 0.05
