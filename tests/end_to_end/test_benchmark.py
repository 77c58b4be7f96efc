"""That the benchmark runs and adds up. Speed itself is never asserted."""

import json
from dataclasses import asdict, replace

import pytest
import torch
from PIL import Image
from torch.nn.attention import SDPBackend

from benchmarks import (
    gpu,
    gpu_checks,
    grading,
    learning,
    memory,
    plan,
    plot,
    sampling,
    staleness,
    startup,
    tables,
    ulysses,
)
from benchmarks.measure import Measurement, measure
from benchmarks.models import qwen2_5_vl, qwen2_vl
from benchmarks.processes import in_own_process
from benchmarks.workloads import WITHOUT_VLLM, WORKLOADS, Workload, save_model
from open_r1.sampling.steps import LaidOut
from open_r1.sharing.layers.kv_cache import PagedCache
from tests.support.decoding import without_the_check
from tests.support.fake_gpu import fake_gpu
from tests.support.launching import run


@pytest.mark.parametrize(
    ("changes", "computations"),
    [
        pytest.param({}, 24, marks=pytest.mark.slow),
        pytest.param({"group_size": 4, "is_distillation": True}, 12, marks=pytest.mark.slow),
        ({"group_size": 2, "is_dpo": True}, 4),
    ],
)
def test_all_sides_take_the_same_steps(tmp_path, changes, computations):
    save_model(tmp_path, workload := Workload((84, 56), 2, **changes))
    trl, unshared, ours = runs = [
        measure(side, str(tmp_path), workload, steps=1, most_seconds=60) for side in WITHOUT_VLLM
    ]
    assert {(len(own.step_seconds), own.prompt_tokens, own.completion_tokens) for own in runs} == {(1, 52, 2)}
    assert trl.prompt_computations is None
    assert (unshared.prompt_computations, ours.prompt_computations) == pytest.approx((computations, 2))


def test_the_staleness_benchmark_waits_for_its_environment_and_trains_on_older_tokens(tmp_path):
    save_model(tmp_path, workload := replace(staleness.WORKLOADS["game"], group_size=2, completion_tokens=2, turns=2))
    plain, stale = (staleness.measure(str(tmp_path), replace(workload, threads=None), n, 2, 0.1) for n in (0, 1))
    assert plain["staleness/mean"] == 0 < stale["staleness/mean"] and plain["seconds/environment"] > 0


def test_the_sampling_benchmark_counts_the_tokens_of_one_long_completion(tmp_path):
    save_model(
        tmp_path, workload := replace(sampling.BATCHES["one-long"], completion_tokens=40, prompts=3, model="deep")
    )
    ((seconds, tokens),) = sampling.measure("auto", str(tmp_path), "one-long", workload, rounds=1)
    assert seconds > 0 and tokens == 40 + 2 * sampling.SHORT


@pytest.mark.slow
def test_memory_is_level_in_the_number_of_prompts(tmp_path):
    memory.save_model(tmp_path)
    few, many = (in_own_process(memory.measure, str(tmp_path), prompts, (784, 504), 0) for prompts in (24, 96))
    assert many - few < 72 * 2e6  # their pixels take 11 MB each


@pytest.mark.slow
def test_the_host_bound_workload_runs_with_an_adapter(tmp_path):
    save_model(tmp_path, workload := replace(WORKLOADS["host-lora"], completion_tokens=3, threads=None))
    runs = [measure(side, str(tmp_path), workload, steps=1, most_seconds=60) for side in ("trl", "ours")]
    assert {(own.prompt_tokens, own.completion_tokens) for own in runs} == {(50, 3)}


@pytest.mark.slow
def test_both_sides_take_the_same_turns(tmp_path):
    save_model(tmp_path, workload := Workload((84, 56), 9, group_size=2, turns=3))
    runs = [measure(side, str(tmp_path), workload, steps=1, most_seconds=60) for side in ("trl", "ours")]
    assert len({(own.prompt_tokens, own.completion_tokens) for own in runs}) == 1 and runs[0].completion_tokens == 9


@pytest.mark.slow
def test_both_sides_read_the_same_video(tmp_path):
    save_model(tmp_path, workload := Workload((84, 56), 2, frames=4))
    runs = [measure(side, str(tmp_path), workload, steps=1, most_seconds=60) for side in WITHOUT_VLLM[1:]]
    assert {own.prompt_tokens for own in runs} == {52 + 6}


@pytest.mark.slow
def test_the_sequence_parallel_benchmark_takes_one_step_both_ways(tmp_path):
    save_model(tmp_path / "model", Workload((84, 56), 2))
    prompt, *_, gap = ulysses.compare(tmp_path, "video", 176, checkpointing=False, dtype="float32")
    assert prompt == "video, 222 tokens" and float(gap) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["clevr", "clevr, LoRA"])
def test_the_plan_is_near_a_measured_peak(tmp_path, name):
    planned, _, measured = plan.compare(plan.CASES[name], tmp_path)
    assert planned == pytest.approx(measured, rel=0.2)


def test_the_real_sizes_are_the_published_models():
    with torch.device("meta"):
        configs = [qwen2_vl(1), *map(qwen2_5_vl, ("3B", "7B", "32B"))]
        counts = [gpu.AutoModelForImageTextToText.from_config(config).num_parameters() for config in configs]
    assert counts == [2_208_985_600, 3_754_622_976, 8_292_166_656, 33_452_718_336]


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_start_up_is_measured_on_all_the_rows(checkpoint, tmp_path, kind):
    dataset = startup.write_dataset(tmp_path, kind, rows=30, image_side=40)
    assert startup.start_up(checkpoint(), dataset).rows == 30


def test_the_grading_benchmark_counts_both_kinds_of_mistake():
    cases = [{"completion": "3", "solution": solution, "correct": ok} for solution in (3, 4, 5) for ok in (True, False)]
    assert grading.table_row("cases", cases).startswith("| cases | 6 | 1 | 2 |")


def test_the_tables_give_medians_spreads_and_ratios_and_the_plot_draws_them(tmp_path):
    ours = Measurement([3.0], 3e9, 2e9, 50, 2, {"sampling": 1, "reference": 0.5, "update": 1.5}, 2, 0.6)
    trl = [Measurement([9.0, 12.0], 4e9, 2e9, 50, 2), Measurement([30.0], 6e9, 2e9, 50, 2)]
    results = {"w": {"trl": trl, "unshared": [None], "ours": [ours, ours]}}
    rows = [table(results).splitlines()[-1] for table in (tables.time_table, tables.memory_table, tables.profile_table)]
    assert rows == [
        "| w | 50 + 2 | 12.0 s (9.0 to 30.0) | out of memory | 3.0 s (3.0 to 3.0) | 4.0× (3.5 to 10.0) |  |",
        "| w | 4.00 GB | out of memory | 1.00 GB | 0.25 | 3.0 GB |",
        "| w | 1.0 s | 0.5 s | 1.5 s | 2 | 60% |",
    ]
    (tmp_path / "saved.json").write_text(json.dumps(results, default=asdict))
    assert plot.load(tmp_path / "saved.json") == results
    plot.draw(results, tmp_path / "plot.png")
    assert (11, 87, 208) in {colour for _, colour in Image.open(tmp_path / "plot.png").convert("RGB").getcolors(9999)}


def test_the_learning_benchmark_trains_until_its_target(checkpoint):
    task = learning.Task(checkpoint(), checkpoint(), targets=[0, 1.1], train_rows=4, test_rows=4, epochs=2)
    outcomes = {side: {0: learning.learn(side, task, seed=0)} for side in ("curriculum", "hint")}
    for (first,), end in (vars(by_seed[0]).values() for by_seed in outcomes.values()):
        assert (first.step, end.step) == (1, 2) and 0 < first.seconds < end.seconds
    assert ["| over" in line for line in learning.table(outcomes, task.targets).splitlines()[2:]] == [0, 0, 1, 1]
    assert learning.learn("trl", replace(task, targets=[0]), seed=0).end.step == 1


def small_config():
    config = qwen2_vl(4, vocabulary=1024, **gpu.TOKEN_IDS)
    text = config.text_config
    text.num_hidden_layers, text.layer_types, text.intermediate_size = 2, text.layer_types[:2], 64
    config.vision_config.depth, config.vision_config.embed_dim = 1, 32
    return config


@pytest.fixture
def short_completions(monkeypatch):
    monkeypatch.setattr(gpu_checks, "LONGEST_COMPLETION", 60)


def test_the_gpu_commands_checks_pass_on_a_cpu(short_completions, capsys):
    assert gpu.run(small_config(), torch.device("cpu"), {"tiny": (2, 2, 3)}, steps=1)
    out = capsys.readouterr().out
    assert out.count("ok  ") == 9 and "| tiny | " in out


def test_the_gpu_commands_checks_can_fail(short_completions, capsys, monkeypatch):
    monkeypatch.setattr("open_r1.sharing.attention._mask", lambda plan, query, key: {"is_causal": plan.is_causal})
    monkeypatch.setattr("open_r1.sharing.attention.SDPA_BACKENDS", [SDPBackend.MATH])
    assert not gpu.run(small_config(), torch.device("cpu"), {}, steps=1)
    assert capsys.readouterr().out.count("FAILED") == 9


def give_unrelated_logits(monkeypatch):
    monkeypatch.setattr(LaidOut, "logits", lambda *given, right=LaidOut.logits: right(*given).flip(1))


def lose_the_prompts_last_page(monkeypatch):
    monkeypatch.setattr(PagedCache, "copy", lambda self, sources, targets: None)


def read_a_neighbours_pages(monkeypatch):
    def plan(self, paths, *others, right=PagedCache.plan):
        table, *tiles = right(self, paths, *others)
        return [table.roll(1, dims=0), *tiles]

    monkeypatch.setattr(PagedCache, "plan", plan)


@pytest.mark.parametrize("fault", [None, give_unrelated_logits, lose_the_prompts_last_page, read_a_neighbours_pages])
def test_the_check_of_decoding_finds_each_fault_in_bf16_too(short_completions, monkeypatch, fault):
    weights = gpu.AutoModelForImageTextToText.from_config(small_config(), dtype=torch.bfloat16)
    without_the_check(monkeypatch)
    if fault is not None:
        fault(monkeypatch)
    with fake_gpu():
        findings = list(gpu_checks.check_decoding(weights.to("cuda")))
    assert [passed for passed, text in findings if "are off by" in text] == [fault is None] * 3, findings


def test_the_check_of_gradients_finds_a_small_one_that_is_missing(monkeypatch):
    def without_a_norms_gradient(side, *arguments, right=gpu_checks.Side.prepare):
        model, path = right(side, *arguments)
        model.model.visual.blocks[0].norm1.weight.register_hook(lambda gradient: gradient * (not side.is_shared))
        return model, path

    monkeypatch.setattr(gpu_checks.Side, "prepare", without_a_norms_gradient)
    weights = gpu.AutoModelForImageTextToText.from_config(small_config())
    findings = list(gpu_checks.check_exactness(weights, [gpu_checks.Side(True, "sdpa")]))
    assert [passed for passed, _ in findings] == [True, False] * 2 and "norm1.weight" in findings[-1][1]


@pytest.mark.parametrize("is_broken", [False, True])
def test_the_check_of_attention_calls_and_waits_on_the_stand_in(is_broken, monkeypatch):
    if is_broken:
        monkeypatch.setattr("open_r1.sharing.varlen.varlen_works", lambda case: False)
        monkeypatch.setattr("open_r1.sharing.tower.to_device", torch.Tensor.to)
    weights = gpu.AutoModelForImageTextToText.from_config(small_config())
    with fake_gpu():
        findings = list(gpu_checks.check_one_attention_call(weights.to("cuda")))
    assert [passed for passed, _ in findings] == [not is_broken] * 2, findings


FAKE_PYTHON = """#!/usr/bin/env bash
echo "$CUDA_VISIBLE_DEVICES $*"
[[ $* != *pytest* ]]
"""


def test_the_gpu_script_runs_the_chosen_parts_on_the_first_device_and_names_those_that_fail(tmp_path):
    (tmp_path / "python3").write_text(FAKE_PYTHON)
    (tmp_path / "python3").chmod(0o755)
    command = ["bash", "-c", "PATH=$0:$PATH bash run_scripts/gpu.sh", tmp_path]
    out, err = run(command, fails=True, PARTS="tests trl-16", CUDA_VISIBLE_DEVICES="3,4", VIRTUAL_ENV="any")
    _, tests, comparison = out.splitlines()
    assert tests == "3 -m pytest tests/gpu" and "--prompts 16" in comparison
    assert err.endswith("these parts failed: tests\n")
    assert "PARTS cannot hold check." in run(command, fails=True, PARTS="check")[1]


def test_the_gpu_command_needs_only_torch_and_transformers():
    absent = ["trl", "accelerate", "datasets", "peft", "PIL", "torchvision", "psutil", "math_verify", "deepspeed"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import benchmarks.gpu as gpu; gpu.main()"
    assert "no GPU is visible" in run(["python", "-c", code], fails=True)[1]
