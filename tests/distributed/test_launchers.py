"""The command lines and scripts that start a run, on two real processes."""

import io
import json
import re
import runpy
from pathlib import Path

import pytest
import torch
from datasets import Dataset

from tests.support import data, replies
from tests.support.checkpoints import load
from tests.support.decoding import FELL_BACK
from tests.support.launching import SCRIPT, SMALL_RUN, case, free_port, needs_deepspeed, run, torchrun
from tests.support.training import metrics, rollouts

R1V_FLAGS = (
    "--deepspeed local_scripts/zero3.json --output_dir={O} --model_name_or_path={M} --dataset_name={D} "
    "--max_prompt_length 8192 --per_device_train_batch_size 1 --gradient_accumulation_steps 8 --num_generations 8 "
    "--logging_steps 1 --bf16 --report_to wandb --gradient_checkpointing false "
    "--attn_implementation flash_attention_2 --max_pixels 2359296 --save_total_limit 8 --num_train_epochs 10 "
    "--run_name X --save_steps 100 --save_only_model true --logit_computation_mini_batch_size 1"
)


@pytest.mark.slow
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


@pytest.mark.slow
@needs_deepspeed
@pytest.mark.parametrize(("recipe", "environment"), [("clevr", {}), ("geoqa", {"DEEPSPEED": ""}), ("lora", {})])
def test_the_recipes_run(checkpoint, tmp_path, recipe, environment):
    rows = data.write_r1v_file(tmp_path / "data", data.ONE_IMAGE_EACH * 4)
    given = {"MODEL": checkpoint(), "DATASET": rows, "NPROC_PER_NODE": "2", "OUTPUT_DIR": str(tmp_path / "a run")}
    _, err = run(
        ["bash", f"run_scripts/grpo_{recipe}.sh", "--max_steps=1"], MASTER_PORT=free_port(), **given | environment
    )
    assert ("ZeRO-3" if recipe == "clevr" else "DDP") in err
    assert "decoding graph" in err and FELL_BACK not in err
    assert len(rollouts(tmp_path / "a run")) == 16 * 8


@pytest.mark.slow
@needs_deepspeed
def test_easyr1s_recipe_samples_512_prompts_at_once_and_trains_four_steps_on_them(checkpoint, tmp_path):
    for split, count in (("train", 513), ("test", 3)):  # one of the test's rows is among the others
        rows = [
            {"images": [data.picture((30, 30), seed)], "problem": "<image>Find x.", "answer": str(seed)}
            for seed in (range(count) if split == "train" else range(512, 512 + count))
        ]
        Dataset.from_list(rows).to_parquet(tmp_path / "geometry" / "data" / f"{split}-00000-of-00001.parquet")
    given = {"MODEL": checkpoint("qwen2_5_vl"), "DATASET": str(tmp_path / "geometry"), "NPROC_PER_NODE": "2"}
    small = ["--max_steps=4", "--eval_steps=4", "--max_completion_length=3", "--min_pixels=3136"]
    folder = tmp_path / "run"
    run(["bash", "run_scripts/grpo_geometry3k.sh", *small], MASTER_PORT=free_port(), OUTPUT_DIR=str(folder), **given)
    records = rollouts(folder)
    assert len(records) == 512 * 5 and {record["row"] for record in records} == set(range(512))
    assert [record["step"] for record in metrics(folder)] == [1, 2, 3, 4]
    validated = json.loads((folder / "validation" / "step-4" / "results.json").read_text())
    assert validated["sampling"]["temperature"] == 0.6 and "MUST BE put in \\boxed{}." in validated["prompt"]


@pytest.mark.parametrize(("processes", "accumulation", "sampled"), [("8", "8", "512"), ("6", "11", "528")])
def test_easyr1s_recipe_samples_four_whole_steps_on_any_number_of_gpus(tmp_path, processes, accumulation, sampled):
    (tmp_path / "python").write_text('#!/usr/bin/env bash\necho "$@"\n')
    (tmp_path / "python").chmod(0o755)
    command = ["bash", "-c", "PATH=$0:$PATH bash run_scripts/grpo_geometry3k.sh", tmp_path]
    flags = dict(re.findall(r"--(\w+) (\d+)", run(command, VIRTUAL_ENV="any", NPROC_PER_NODE=processes)[0]))
    assert (flags["gradient_accumulation_steps"], flags["generation_batch_size"]) == (accumulation, sampled)


@pytest.mark.parametrize(
    ("environment", "backend"),
    [
        ({}, "zero2.json"),
        ({"MODEL": "other"}, "zero3.json"),
        ({"DEEPSPEED": "own.json"}, "own.json"),
        ({"FSDP": "own.json"}, None),
    ],
)
def test_the_2b_model_takes_zero_2_unless_the_user_chooses(tmp_path, environment, backend):
    (tmp_path / "python").write_text('#!/usr/bin/env bash\necho "$@"\n')
    (tmp_path / "python").chmod(0o755)
    out, _ = run(
        ["bash", "-c", "PATH=$0:$PATH bash run_scripts/grpo_clevr.sh", tmp_path], VIRTUAL_ENV="any", **environment
    )
    assert [Path(config).name for config in re.findall(r"--deepspeed (\S+)", out)] == ([backend] if backend else [])


@pytest.mark.slow
@needs_deepspeed
@pytest.mark.parametrize(("recipe", "family"), [("qwen3_5", "qwen3_5"), ("gemma", "gemma3"), ("gemma", "gemma4")])
def test_the_recipes_for_other_families_share_prompts(checkpoint, tmp_path, recipe, family):
    rows = data.write_r1v_file(tmp_path / "data", data.MIXED_SIZES)
    given = {"MODEL": checkpoint(family), "DATASET": rows, "NPROC_PER_NODE": "2", "OUTPUT_DIR": str(tmp_path / "run")}
    _, err = run(["bash", f"run_scripts/grpo_{recipe}.sh", "--max_steps=1"], MASTER_PORT=free_port(), **given)
    assert "ZeRO-3, bf16" in err and "shared prompt" in err and "decoding graph" in err
    assert FELL_BACK not in err and "does not fit" not in err
    thinks = [record["completion"].startswith("<think>") for record in rollouts(tmp_path / "run")]
    assert thinks == [family == "qwen3_5"] * 4 * 8


@pytest.mark.slow
@needs_deepspeed
@pytest.mark.parametrize("recipe", ["sft_clevr", "dpo", "reward_model", "ppo_clevr", "distill_clevr"])
def test_the_other_trainers_recipes_run(checkpoint, teacher, tmp_path, recipe):
    rows = replies.write_rows(tmp_path / "data", data.MIXED_SIZES * 4)
    given = {"MODEL": checkpoint(), "DATASET": rows, "NPROC_PER_NODE": "2", "OUTPUT_DIR": str(tmp_path / "a run")}
    given["TEACHER"] = teacher()
    _, err = run(["bash", f"run_scripts/{recipe}.sh", "--max_steps=1"], MASTER_PORT=free_port(), **given)
    assert "ZeRO-3, bf16" in err and [record["step"] for record in metrics(tmp_path / "a run")] == [1]


@pytest.mark.slow
@needs_deepspeed
def test_the_deepeyes_recipe_runs_on_its_datasets_layout(caller, tmp_path):
    def row(number, size):
        data.picture(size).save(png := io.BytesIO(), "PNG")
        return {
            "data_source": "vstar",
            "prompt": [{"role": "system", "content": "Another tool."}, {"role": "user", "content": "<image>\nSo?"}],
            "images": [{"bytes": png.getvalue(), "path": None}],
            "env_name": "visual_toolbox_v2",
            "reward_model": {"ground_truth": "left", "style": "model"},
            "extra_info": {"question": f"Row {number}?", "answer": "left"},
        }

    Dataset.from_list([row(i, *sizes) for i, sizes in enumerate(data.ONE_IMAGE_EACH)]).to_parquet(
        tmp_path / "0.parquet"
    )
    given = {"MODEL": caller("qwen2_5_vl"), "DATASET": str(tmp_path / "0.parquet"), "OUTPUT_DIR": str(tmp_path / "run")}
    given["REWARD"] = "accuracy"
    flags = ["--question_column", "extra_info.question", "--max_steps=1", "--gradient_accumulation_steps=1"]
    run(["bash", "run_scripts/grpo_deepeyes.sh", *flags], MASTER_PORT=free_port(), NPROC_PER_NODE="2", **given)
    assert (
        metrics(tmp_path / "run")[0]["tools/use_ratio"] > 0
        and "looked_and_right" in rollouts(tmp_path / "run")[0]["rewards"]
    )
    assert data.read_jsonl(tmp_path / "run" / "prompts" / "train.jsonl")[0]["question"].startswith("Row")


@pytest.mark.slow
@needs_deepspeed
def test_the_frozen_lake_recipe_runs_on_maps_that_are_held_apart(checkpoint, tmp_path):
    runpy.run_path(str(data.ROOT / "examples/frozen_lake/write_levels.py"))["main"](tmp_path / "levels", 8, 4)
    given = {
        "MODEL": checkpoint("qwen2_5_vl"),
        "DATASET": str(tmp_path / "levels"),
        "OUTPUT_DIR": str(tmp_path / "run"),
    }
    flags = ["--max_steps=1", "--gradient_accumulation_steps=1", "--max_turns=4", "--max_turn_length=4"]
    run(["bash", "run_scripts/grpo_frozen_lake.sh", *flags], MASTER_PORT=free_port(), NPROC_PER_NODE="2", **given)
    records, validation = rollouts(tmp_path / "run"), tmp_path / "run" / "validation" / "step-0"
    assert all(one["rewards"] == {"environment": pytest.approx(-0.4)} for one in records)  # it names no action
    held_out = {one["turns"][0]["images"][0] for one in data.read_jsonl(validation / "predictions.jsonl")}
    assert len(held_out) == 4 == len({one["turns"][0]["images"][0] for one in records} - held_out)


@pytest.mark.slow
def test_the_script_that_teaches_a_game_runs_on_the_real_model(tmp_path):
    """One step of each stage. What a whole run learns is measured in docs/performance.md."""
    out, _ = run(["bash", "run_scripts/catch.sh"], OUTPUT_DIR=str(tmp_path), SFT_STEPS="1", STEPS="1", TEST_LEVELS="2")
    assert all(word in out for word in ("cold-start", "grpo", "success"))


@pytest.mark.slow
def test_the_script_that_teaches_where_to_look_runs_on_the_real_model(tmp_path):
    """One step of each stage. What a whole run learns is measured in docs/performance.md."""
    out, _ = run(["bash", "run_scripts/look.sh"], OUTPUT_DIR=str(tmp_path), SFT_STEPS="1", STEPS="1", TEST_ROWS="2")
    assert all(name in out for name in ("cold-start", "grpo", "Without the tool"))
    assert "turns" in rollouts(tmp_path / "with-tool" / "grpo")[0]


@pytest.mark.slow
def test_the_r1_pipeline_runs_on_the_real_model(tmp_path):
    """One step of each stage. What a whole run learns is measured in docs/performance.md."""
    sizes = {"SFT_STEPS": "1", "STEPS": "1", "TEST_ROWS": "2"}
    out, _ = run(["bash", "run_scripts/r1_pipeline.sh"], OUTPUT_DIR=str(tmp_path), **sizes)
    assert all(name in out for name in ("SmolVLM", "cold-start", "grpo"))
    assert rollouts(tmp_path / "grpo")[0]["rewards"].keys() == {"accuracy_reward", "format_reward"}


FAKE_SLURM = {
    "scontrol": "printf '127.0.0.1\\nsecond\\n'",
    "srun": 'shift; SLURM_NODEID=1 "$@" & SLURM_NODEID=0 "$@" && wait $!',
}


@pytest.mark.slow
@needs_deepspeed
def test_the_slurm_script_joins_two_torchrun_launches_as_two_nodes(checkpoint, tmp_path):
    """Slurm's two commands are stand-ins. Everything that they start is real."""
    for name, script in FAKE_SLURM.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    rows = data.write_r1v_file(tmp_path / "data", data.MIXED_SIZES)
    given = {"MODEL": checkpoint(), "DATASET": rows, "NPROC_PER_NODE": "1", "OUTPUT_DIR": str(tmp_path / "a run")}
    given |= {"SLURM_JOB_NODELIST": "nodes", "SLURM_JOB_NUM_NODES": "2", "MASTER_PORT": free_port()}
    with_slurm = ["bash", "-c", 'PATH=$0:$PATH bash run_scripts/grpo_slurm.sh "$@"', tmp_path]
    _, err = run(
        [*with_slurm, "--max_steps=2", "--max_completion_length=6", "--per_device_train_batch_size=1"], **given
    )
    assert "2 × cpu, DeepSpeed ZeRO-3" in err and len(rollouts(tmp_path / "a run")) == 2 * 4 * 8
    load(tmp_path / "a run")


@pytest.mark.parametrize("engine", [case("ddp"), case("zero3"), case("fsdp")])
def test_accelerate_launch(checkpoint, tmp_path, engine):
    chosen = {
        "ddp": ["--multi_gpu"],
        "zero3": ["--use_deepspeed", "--zero_stage=3", "--zero3_init_flag=true", "--zero3_save_16bit_model=true"],
        "fsdp": ["--use_fsdp", "--fsdp_version=2", "--fsdp_auto_wrap_policy=TRANSFORMER_BASED_WRAP"],
    }[engine]
    launcher = ["accelerate", "launch", "--num_processes=2", f"--main_process_port={free_port()}", *chosen]
    rows = data.write_r1v_file(tmp_path / "data", data.MIXED_SIZES)
    given = [f"--model_name_or_path={checkpoint()}", f"--dataset_name={rows}", f"--output_dir={tmp_path / 'run'}"]
    environment = {"FSDP_ON_CPU": "1"} if engine == "fsdp" else {}
    _, err = run([*launcher, "--mixed_precision=bf16", SCRIPT, *given, *SMALL_RUN, "--max_steps=2"], **environment)
    name = {"ddp": "DDP", "zero3": "DeepSpeed ZeRO-3", "fsdp": "FSDP2"}[engine]
    assert f"2 × cpu, {name}, bf16" in err
    assert len(rollouts(tmp_path / "run")) == 16 and all(
        record["grad_norm"] > 0 for record in metrics(tmp_path / "run")
    )
    load(tmp_path / "run")


@pytest.mark.slow
def test_the_quickstart_runs_on_the_real_model(tmp_path):
    """Two steps only. What a whole run learns is measured in docs/performance.md."""
    out, _ = run(["bash", "run_scripts/quickstart.sh"], OUTPUT_DIR=str(tmp_path), STEPS="2", TEST_ROWS="5")
    for name, line in zip(("before", "after"), out.splitlines(), strict=False):
        results = json.loads((tmp_path / name / "results.json").read_text())
        assert line.startswith(name) and f"({results['correct']} of 5 held-out scenes" in line
    assert "best constant answer  20.0%" in out
    assert len(rollouts(tmp_path / "run")) == 2 * 32
    page = (tmp_path / "run" / "report.html").read_text()
    assert out.endswith("report.html\n") and "<b>before</b>" in page and "<b>after</b>" in page
