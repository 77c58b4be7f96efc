"""Two real processes over gloo, with DDP and with DeepSpeed."""

import json

import pytest
import torch

from open_r1.cli import main
from tests.support import data, plain
from tests.support.checkpoints import load
from tests.support.launching import free_port, needs_deepspeed, run, torchrun
from tests.support.training import metrics, rollouts

R1V_FLAGS = (
    "--deepspeed local_scripts/zero3.json --output_dir={O} --model_name_or_path={M} --dataset_name={D} "
    "--max_prompt_length 8192 --per_device_train_batch_size 1 --gradient_accumulation_steps 8 --num_generations 8 "
    "--logging_steps 1 --bf16 --report_to wandb --gradient_checkpointing false "
    "--attn_implementation flash_attention_2 --max_pixels 2359296 --save_total_limit 8 --num_train_epochs 10 "
    "--run_name X --save_steps 100 --save_only_model true --logit_computation_mini_batch_size 1"
)


@needs_deepspeed
def test_r1vs_command_line_runs_unchanged(checkpoint, tmp_path):
    rows = data.write_r1v_file(tmp_path / "data", data.ONE_IMAGE_EACH * 4)
    flags = R1V_FLAGS.format(O=tmp_path / "run", M=checkpoint(), D=rows).split()
    wandb = {"WANDB_MODE": "offline", "WANDB_DIR": str(tmp_path), "WANDB_ERROR_REPORTING": "false"}
    out, err = torchrun("src/open_r1/grpo.py", *flags, **wandb)

    assert out.endswith(f"Trained for 10 steps. The model is in {tmp_path / 'run'}\n")
    assert "2 × cpu, DeepSpeed ZeRO-3, bf16" in err and err.count("flash_attention_2 cannot run") == 1
    assert [record["step"] for record in metrics(tmp_path / "run")] == list(range(1, 11))
    assert len(rollouts(tmp_path / "run")) == 10 * 16 * 8
    (offline_run,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"frac_reward_zero_std" in offline_run.read_bytes()
    start, saved = load(checkpoint())[0], load(tmp_path / "run", dtype="float32")[0]
    torch.testing.assert_close(saved.state_dict(), start.state_dict(), rtol=0.01, atol=1e-4)


def two_rank_step(folder, rows, tmp_path, engine, *flags):
    if engine != "ddp":
        config = json.loads((data.ROOT / "local_scripts" / f"{engine}.json").read_text())
        if engine == "zero3":  # or a tiny model would stay whole on every rank
            config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
        (tmp_path / "engine.json").write_text(json.dumps(config))
        flags = ("--deepspeed", tmp_path / "engine.json", *flags)
    given = [f"--model_name_or_path={folder}", f"--dataset_name={rows}", f"--output_dir={tmp_path / 'run'}"]
    given += ["--num_generations=4", "--max_completion_length=6", "--max_steps=1", "--logging_steps=1"]
    given += ["--gradient_accumulation_steps=2", "--shuffle_dataset=false", "--save_strategy=no", "--max_grad_norm=0"]
    # With so large an epsilon, Adam's first update is the gradient itself, and shows its size.
    given += ["--learning_rate=1e4", "--adam_epsilon=1e4", "--reward_funcs", "tests.support.training:token_reward"]
    torchrun("tests/support/two_ranks.py", *given, *flags)
    for rank in range(2):
        report = json.loads((tmp_path / "run" / f"rank{rank}.json").read_text())
        assert report["engine"] == ("DistributedDataParallel" if engine == "ddp" else "DeepSpeedEngine")
        assert (report["partitioned"] > 0) == (engine == "zero3")
    return rollouts(tmp_path / "run")


def slow(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, needs_deepspeed], id=" ".join(values).strip())


@pytest.mark.parametrize(
    ("family", "engine", "flags"),
    [
        ("qwen2_vl", "ddp", ""),
        pytest.param("qwen2_vl", "zero3", "", marks=needs_deepspeed),
        slow("qwen2_vl", "zero2", ""),
        slow("qwen2_vl", "zero3", "--bf16"),
        slow("qwen3_vl", "zero3", "--ds3_gather_for_generation=false --logit_computation_mini_batch_size=1"),
        slow("idefics3", "zero3", "--gradient_checkpointing=false"),
        slow("qwen2_5_vl", "zero3", "--share_prompt=false"),
    ],
)
def test_two_ranks_take_the_plain_gradient_step(checkpoint, tmp_path, family, engine, flags):
    # Rank 0 gets only text, and rank 1 gets the images.
    sizes = data.ONE_IMAGE_EACH if "share_prompt" in flags else [[], [], [(84, 56)], [(56, 112), (60, 60)]]
    rows = data.write_r1v_file(tmp_path / "data", sizes)
    records = two_rank_step(
        checkpoint(family), rows, tmp_path, engine, "--question_template={question}", *flags.split()
    )

    model, processor = load(checkpoint(family))
    plain_rows = [
        {"prompt": data.chat(f"Row {row}?", len(sizes[row])), "images": [data.picture(s, seed=row) for s in sizes[row]]}
        for row in range(4)
    ]
    plain.backpropagate_advantages(model, processor, plain_rows, records)
    trained = dict(load(tmp_path / "run")[0].named_parameters())
    update = {name: (before - trained[name]).detach() for name, before in model.named_parameters()}
    if "bf16" in flags:
        assert plain.overall_error(update, plain.gradients(model)) < 0.15
    else:
        plain.assert_same_gradients(update, plain.gradients(model), tolerance=1e-3)


def test_ranks_draw_different_samples_and_groups_do_not_mix(checkpoint, tmp_path):
    records = [{"problem": "The same", "solution": f"<answer> {row} </answer>"} for row in range(4)]
    rows = data.write_jsonl(tmp_path / "rows.jsonl", records)
    records = two_rank_step(checkpoint(), rows, tmp_path, "ddp", "--reward_funcs", "tests.support.training:row_reward")
    assert all(record["rewards"] == {"row_reward": record["row"]} and record["advantage"] == 0 for record in records)
    by_row = {row: str([r["completion_ids"] for r in records if r["row"] == row]) for row in range(4)}
    assert len(records) == 16 and len(set(by_row.values())) == 4


@pytest.mark.slow
@needs_deepspeed
@pytest.mark.parametrize(("recipe", "environment"), [("clevr", {}), ("geoqa", {"DEEPSPEED": ""})])
def test_the_recipes_run(checkpoint, tmp_path, recipe, environment):
    rows = data.write_r1v_file(tmp_path / "data", data.ONE_IMAGE_EACH)
    given = {"MODEL": checkpoint(), "DATASET": rows, "NPROC_PER_NODE": "2", "OUTPUT_DIR": str(tmp_path / "a run")}
    _, err = run(
        ["bash", f"run_scripts/grpo_{recipe}.sh", "--max_steps=1"], MASTER_PORT=free_port(), **given | environment
    )
    assert ("DDP" if environment else "ZeRO-3") in err
    assert len(rollouts(tmp_path / "a run")) == 4 * 8


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_deepspeed_configs_leave_everything_to_the_flags(name):
    config = json.loads((data.ROOT / "local_scripts" / f"{name}.json").read_text())
    assert config.pop("zero_optimization")["stage"] == int(name[-1])
    assert all(value in ("auto", {"enabled": "auto"}) for value in config.values())


@pytest.mark.slow
def test_the_quickstart_runs_on_the_real_model(tmp_path):
    """Two steps only. What a whole run learns is measured in docs/performance.md."""
    out, _ = run(["bash", "run_scripts/quickstart.sh"], OUTPUT_DIR=str(tmp_path), STEPS="2", TEST_ROWS="5")
    for name, line in zip(("before", "after"), out.splitlines(), strict=False):
        results = json.loads((tmp_path / name / "results.json").read_text())
        assert line.startswith(name) and f"({results['correct']} of 5 held-out scenes" in line
    assert "best constant answer  20.0%" in out
    assert len(rollouts(tmp_path / "run")) == 2 * 32


@pytest.mark.slow
@needs_deepspeed
@pytest.mark.parametrize("engine", ["ddp", "zero3"])
def test_validation_on_two_ranks_scores_each_row_once_as_eval_does(checkpoint, tmp_path, engine):
    rows = data.write_r1v_file(tmp_path / "data", [*data.MIXED_SIZES, []])
    flags = ["--eval_strategy=steps", "--eval_dataset_name", rows, "--per_device_eval_batch_size=2"]
    two_rank_step(checkpoint(), rows, tmp_path, engine, *flags, "--learning_rate=100")
    given = [f"--model_name_or_path={tmp_path / 'run'}", f"--dataset_name={rows}", f"--output_dir={tmp_path}"]
    assert main(["eval", *given, "--reward_funcs", "accuracy", "tests.support.training:token_reward"]) == 0
    validated = data.read_jsonl(tmp_path / "run" / "validation" / "step-1" / "predictions.jsonl")
    assert len(validated) == 5 and validated == data.read_jsonl(tmp_path / "predictions.jsonl")
