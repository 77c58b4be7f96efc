"""Training, resuming and scoring on a node with no network and no compiler: on a GPU, or else on the stand-in."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.support import data
from tests.support.decoding import FELL_BACK
from tests.support.launching import SMALL_RUN, run, small_run
from tests.support.resuming import assert_same_run
from tests.support.training import metrics, rollouts

CASES = [(family, flags) for family in ("qwen2_5_vl", "qwen3_5") for flags in ("", "--use_peft")]
THREE_STEPS = ["--max_steps=3", "--save_steps=2", "--per_device_train_batch_size=2", "--learning_rate=1e-3"]
HAS_GPU = torch.cuda.is_available()


def on_a_node(commands, folder, **variables):
    """Each command's report, and the log."""
    without_compiler = {"PATH": str(Path(sys.executable).parent), "CC": "/none", "TRITON_CACHE_DIR": str(folder)}
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    command = [sys.executable, "-m", "tests.support.fake_gpu_node", json.dumps(commands)]
    out, err = run(command, CUDA_VISIBLE_DEVICES=first_gpu, **without_compiler, **variables)
    return [json.loads(line.removeprefix("REPORT")) for line in out.splitlines() if line.startswith("REPORT")], err


@pytest.fixture
def rows(tmp_path):
    return data.write_r1v_file(tmp_path / "data", data.MIXED_SIZES * 2, lambda row: {"chosen": "yes", "rejected": "no"})


def test_grpo_trains_saves_and_resumes_and_eval_scores_the_result(checkpoint, rows, tmp_path):
    commands, folders = [], [tmp_path / f"{family}{flags}" for family, flags in CASES]
    for (family, flags), folder in zip(CASES, folders, strict=True):
        train = ["grpo", f"--model_name_or_path={checkpoint(family)}", f"--dataset_name={rows}", *SMALL_RUN]
        train += [*THREE_STEPS, "--bf16", *flags.split()]
        commands += [
            [*train, f"--output_dir={folder}/straight"],
            [*train, f"--output_dir={folder}/resumed", f"--resume_from_checkpoint={folder}/straight/checkpoint-2"],
            ["eval", f"--model_name_or_path={folder}/resumed", f"--dataset_name={rows}", f"--output_dir={folder}/eval"],
        ]
    reports, err = on_a_node(commands, tmp_path)
    assert [(report["status"], report["connections"]) for report in reports] == [(0, [])] * len(commands), err
    assert FELL_BACK not in err and "Likely causes" not in err
    if not HAS_GPU:
        assert all(report["calls"]["replay"] and report["calls"]["_varlen_attn"] for report in reports)
        assert all(report["calls"]["_fused_adamw_"] for report in reports[::3])

    for folder in folders:
        summary = json.loads((folder / "straight" / "run.json").read_text())["summary"]
        assert summary["device"] != "cpu" and summary["precision"].startswith("bf16")
        logs = metrics(folder / "straight")
        assert logs[0]["kl"] == 0 < logs[2]["kl"] and len(logs) == 3
        assert all(0 < log["sampler/logprob_gap"] < 0.05 and log["grad_norm"] > 0 for log in logs)
        assert rollouts(folder / "resumed") == rollouts(folder / "straight")
        if not HAS_GPU:  # whose backward pass adds in any order
            assert_same_run(folder / "resumed", folder / "straight")
        results = json.loads((folder / "eval" / "results.json").read_text())
        assert (results["total"], results["dtype"]) == (8, "bfloat16")


@pytest.mark.slow
def test_the_other_commands_run_there_too(checkpoint, teacher, caller, rows, tmp_path):
    def training(name, model, *flags):
        given = [f"--model_name_or_path={model}", f"--dataset_name={rows}", f"--output_dir={tmp_path / name}"]
        return [command := name.partition("+")[0], *given, *small_run(command), *THREE_STEPS, *flags]

    turns = ["--tools=zoom", "--max_turns=3", "--max_turn_length=8", "--max_completion_length=500"]
    commands = [training(name, checkpoint()) for name in ("sft", "dpo", "reward-model", "ppo")]
    commands += [
        training("distill", checkpoint(), f"--teacher_model_name_or_path={teacher()}"),
        training("grpo+tools", caller(), *turns, "--do_eval", f"--eval_dataset_name={rows}", "--held_out_overlap=keep"),
        training("grpo+unshared", checkpoint(), "--share_prompt=false", "--pure_bf16"),
        training("grpo+experts", checkpoint("qwen3_vl_moe"), "--reward_funcs", str(tmp_path / "reward-model")),
        ["generate", f"--model_name_or_path={tmp_path}/sft", "--question=Why?", "--max_completion_length=12"],
    ]
    reports, err = on_a_node(commands, tmp_path)
    assert [(report["status"], report["connections"]) for report in reports] == [(0, [])] * len(commands), err
    assert FELL_BACK not in err


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="sets the stand-in's memory, and a real node may have the kernels cached")
def test_what_cannot_work_there_is_named(checkpoint, rows, tmp_path):
    train = ["grpo", f"--model_name_or_path={checkpoint()}", f"--dataset_name={rows}", *SMALL_RUN, *THREE_STEPS]
    train.append(f"--output_dir={tmp_path}/run")
    commands = [[*train, '--model_init_kwargs={"use_kernels": true}'], train]
    reports, err = on_a_node(commands, tmp_path, HF_HUB_OFFLINE="1", FAKE_GPU_BYTES="100000")
    assert [report["status"] for report in reports] == [2, 2]
    assert "Ran out of memory in start-up" in err and "--use_peft" in err
    reports, err = on_a_node(commands[:1], tmp_path, HF_HUB_OFFLINE="1")
    assert reports[0]["status"] == 2 and "use_kernels cannot be honoured" in err


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="reads the stand-in's memory")
def test_eval_frees_each_checkpoint_before_the_next(checkpoint, rows, tmp_path):
    models = [checkpoint(family) for family in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5")]
    given = [f"--dataset_name={rows}", "--max_completion_length=2", "--model_name_or_path"]
    commands = [["eval", f"--output_dir={tmp_path / str(n)}", *given, model] for n, model in enumerate(models)]
    reports, _ = on_a_node([*commands, ["eval", f"--output_dir={tmp_path}/all", *given, *models]], tmp_path)
    *alone, together = (report["peak_bytes"] for report in reports)
    smallest = min(transformers.AutoModelForImageTextToText.from_pretrained(one).num_parameters() for one in models)
    assert together < max(alone) + smallest


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="they run by themselves")
def test_the_tests_that_need_a_gpu_pass_on_the_stand_in(tmp_path):
    """So that a mistake in one of them is not first found on a GPU."""
    code = "import sys, pytest, tests.support.fake_gpu_node as node\n"
    code += "with node.whole_fake_gpu(): sys.exit(pytest.main(sys.argv[1:]))"
    out, _ = run([sys.executable, "-c", code, "tests/gpu/test_gpu.py", f"--basetemp={tmp_path}/tests"])
    assert int(re.search(r"(\d+) passed", out)[1]) >= 20
