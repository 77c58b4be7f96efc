"""A GPU that torch cannot use. nvidia-smi is a stand-in, and so are torch's answers where a test needs a card."""

import os
import subprocess
import sys

import pytest
import torch
import trl

from open_r1.cli import main
from open_r1.distributed import devices
from open_r1.distributed.devices import refuse_unusable_gpu
from open_r1.trainer import GRPOConfig, Qwen2VLGRPOTrainer
from open_r1.utils.errors import UsageError
from tests.support import data
from tests.support.launching import environment_with
from tests.support.training import token_reward

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a torch that finds no GPU")

A100 = "echo 'NVIDIA A100-SXM4-80GB, 550.54.15, 8.0'"
BEFORE_510 = """case $1 in *compute_cap*) echo 'Field "compute_cap" is not a valid field to query.'; exit 2;; esac
echo 'Tesla T4, 470.82.01'"""
MISMATCH = "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18"
CUDA_13_KERNELS = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


def write_program(path, script):
    path.write_text(f"#!/usr/bin/env bash\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives the machine an nvidia-smi that runs a script, and torch a version of CUDA."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)

    def set_up(script, cuda="13.0"):
        write_program(tmp_path / "nvidia-smi", script)
        monkeypatch.setattr(torch.version, "cuda", cuda)

    return set_up


@pytest.fixture
def cards(machine, monkeypatch):
    """Makes CUDA start, on cards of these compute capabilities."""

    def set_up(capabilities, kernels=CUDA_13_KERNELS, cuda="13.0"):
        machine("exit 1", cuda)
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        answers = {"is_available": True, "init": None, "device_count": len(capabilities), "get_arch_list": kernels}
        for name, answer in (answers | {"get_device_name": "a card"}).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)

    return set_up


@pytest.mark.parametrize(
    ("script", "cuda", "said"),
    [
        (A100, "13.0", r"A100-SXM4-80GB.* needs NVIDIA driver 580 or later, and this one is 550\. .*whl/cu126`"),
        ("echo 'NVIDIA B200, 570.86.10, 10.0'", "13.0", r"is 570\. To use the GPU, use driver 580 or later\. To"),
        (BEFORE_510, "13.0", "T4.* is 470.* use driver 525 or later, and install .*cu126"),
        (A100, None, "built without CUDA.*cu126"),
        ("echo 'NVIDIA H100, 580.65.06, 9.0'", None, "built without CUDA.*cu130"),
        ("echo 'Tesla V100, 580.65.06, 7.0'", None, "built without CUDA.*cu126"),
    ],
)
def test_the_message_has_the_cause_and_the_build_that_would_work(machine, script, cuda, said):
    machine(script, cuda)
    with pytest.raises(UsageError, match=said):
        refuse_unusable_gpu()


def test_any_other_cause_is_quoted_from_torch(machine, monkeypatch):
    def fail():
        raise RuntimeError("Error 802: system not yet initialized")

    machine("echo 'NVIDIA H100, 580.65.06, 9.0'")
    monkeypatch.setattr(torch.cuda, "init", fail)
    with pytest.raises(UsageError, match=r"H100.*Error 802"):
        refuse_unusable_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.raises(UsageError, match="starts with 3, and this machine's last GPU is 0"):
        refuse_unusable_gpu()


def test_a_driver_without_a_device_is_no_gpu(machine, tmp_path):
    for script in ("echo 'No devices were found'; exit 6", "echo 'NVIDIA-SMI has failed'; exit 9", MISMATCH):
        machine(script)
        refuse_unusable_gpu()
    (tmp_path / "nvidia0").touch()
    with pytest.raises(UsageError, match="Reboot"):
        refuse_unusable_gpu()


@pytest.mark.parametrize(
    ("name", "value"), [*(("CUDA_VISIBLE_DEVICES", v) for v in ("", "-1", "NoDevFiles")), ("ACCELERATE_USE_CPU", "1")]
)
def test_the_environment_can_ask_for_the_cpu(machine, monkeypatch, name, value):
    machine(A100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-5ebe9f43")
    with pytest.raises(UsageError):
        refuse_unusable_gpu()
    monkeypatch.setenv(name, value)
    refuse_unusable_gpu()


def test_each_card_in_use_needs_kernels(cards, monkeypatch):
    cards([(8, 9), (7, 0)])
    refuse_unusable_gpu()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(UsageError, match=r"GPU 1 .* capability 7\.0.* only for 7\.5, 8\.0.*cu126.*leave it out"):
        refuse_unusable_gpu()
    cards([(10, 0)], ["sm_80", "sm_90a"], "12.6")
    with pytest.raises(UsageError, match=r"driver 580.*cu130"):
        refuse_unusable_gpu()
    cards([(10, 0)], ["sm_80", "sm_90", "compute_90"], "12.6")
    refuse_unusable_gpu()


@pytest.mark.parametrize("command", ["grpo", "sft", "dpo", "reward-model", "ppo"])
def test_every_trainer_stops(machine, checkpoint, tmp_path, capsys, command):
    machine(A100)
    given = [f"--model_name_or_path={checkpoint()}", "--dataset_name=unread.jsonl", f"--output_dir={tmp_path / 'run'}"]
    capsys.readouterr()
    assert main([command, *given]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("error: This machine has a GPU") and not (tmp_path / "run").exists()


def test_trls_own_config_is_refused_too(machine, checkpoint, tmp_path):
    machine(A100)
    with pytest.raises(UsageError, match="driver 580"):
        Qwen2VLGRPOTrainer(checkpoint(), token_reward, trl.GRPOConfig(str(tmp_path), bf16=False), data.dataset())


def test_what_needs_no_gpu_goes_on(machine, checkpoint, tmp_path):
    machine(A100)
    rows = data.write_r1v_file(tmp_path / "data", data.ONE_IMAGE_EACH)
    for command in ("check", "plan"):
        assert main([command, f"--model_name_or_path={checkpoint()}", f"--dataset_name={rows}"]) == 0
    with pytest.raises(SystemExit, match="0"):
        main(["grpo", "--help"])
    assert GRPOConfig(str(tmp_path), use_cpu=True).device.type == "cpu"


def test_a_recipes_flags_can_ask_for_the_cpu(machine, tmp_path):
    machine(A100)
    (tmp_path / "cpu.yaml").write_text("use_cpu: true")
    config = f"--config={tmp_path / 'cpu.yaml'}"
    for flags in ("--use_cpu --bf16", "--beta 0 --use_cpu true", "--help vllm", config):
        assert devices.main(["auto", *flags.split()]) == 0
    for flags in ("", "--use_cpu=false", f"{config} --use_cpu false"):
        assert devices.main(["auto", *flags.split()]) == 2


def test_a_recipe_stops_before_it_launches_any_rank(tmp_path):
    write_program(tmp_path / "nvidia-smi", BEFORE_510)
    path = os.pathsep.join([str(tmp_path), environment_with()["PATH"]])
    environment = environment_with(PATH=path, CUDA_VISIBLE_DEVICES="0", VIRTUAL_ENV=sys.prefix)
    recipe = ["bash", data.ROOT / "run_scripts" / "grpo_clevr.sh"]
    done = subprocess.run(recipe, env=environment, capture_output=True, text=True)
    (message,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "") and message.startswith("error: This machine has a GPU (Tesla T4)")


@pytest.mark.parametrize(
    ("visible", "kept"), [(None, "0"), ("", ""), ("3", "3"), ("2,0,1", "2"), ("GPU-5ebe-9f43,GPU-77", "GPU-5ebe-9f43")]
)
def test_a_script_of_one_process_takes_the_first_gpu(visible, kept):
    environment = {"PATH": os.environ["PATH"]} | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    script = "set -eu; source run_scripts/common.sh; use_first_gpu; printenv CUDA_VISIBLE_DEVICES"
    assert subprocess.check_output(["bash", "-c", script], cwd=data.ROOT, env=environment, text=True) == f"{kept}\n"
