"""`open-r1 plan`. benchmarks/plan.py holds its estimates to measured peaks."""

import json

import pytest

from benchmarks.models import qwen2_5_vl
from open_r1.cli import main
from open_r1.runs.saved_model import find_checkpoint
from tests.support import data
from tests.support.checkpoints import EXPERT_FAMILIES, SHARED_FAMILIES

BILLIONS = 8.292166656
IN_LINEAR_LAYERS = 0.86816  # their share, without the head
EASY_R1 = "--num_gpus 8 --gpu_memory 80 --deepspeed zero3 --num_generations 5 --max_completion_length 2048"


@pytest.fixture
def plan(tmp_path, capsys, no_weights_load):
    """For a folder that has a 7B model's config and nothing else."""
    qwen2_5_vl("7B").save_pretrained(tmp_path / "7b")

    def planned(flags):
        assert main(["plan", f"--model_name_or_path={tmp_path}/7b", "--json", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return planned


@pytest.mark.parametrize(
    ("flags", "weights", "optimizer", "reference"),
    [
        ("--num_gpus 1", 4, 8, 0),
        ("--num_gpus 1 --offload_ref_model false --optim adamw_bnb_8bit", 4, 2, 4 - 2 * IN_LINEAR_LAYERS),
        ("--num_gpus 1 --offload_ref_model false --sync_ref_model", 4, 8, 4),
        ("--num_gpus 1 --pure_bf16", 2, 6, 0),
        ("--num_gpus 4 --deepspeed zero2", 2, 3, 0),
        ("--num_gpus 4 --deepspeed local_scripts/zero3.json", 0.5, 3, 0.5),
        ("--num_gpus 4 --deepspeed zero3 --beta 0", 0.5, 3, 0),
        ("--num_gpus 4 --deepspeed zero3_offload", 0, 0, 0),
        ("--num_gpus 4 --fsdp_config fsdp2_full_shard", 1, 2, 1),
        ("--num_gpus 16 --fsdp_config fsdp2_hybrid_shard", 0.5, 1, 0.5),
        ("--num_gpus 4 --deepspeed zero3 --trainer ppo", 1, 6, 0.5),
        ("--num_gpus 4 --deepspeed zero3 --trainer sft", 0.5, 3, 0),
    ],
)
def test_bytes_for_each_parameter(plan, flags, weights, optimizer, reference):
    held = plan(flags)["phases"]["update"]
    expected = [size * BILLIONS for size in (weights, optimizer, reference)]
    assert [held["weights"], held["optimizer"], held["reference"]] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        "--num_gpus 1 --gpu_memory 24",
        "--num_gpus 4 --gpu_memory 40 --gradient_checkpointing false",
        "--num_gpus 8 --gpu_memory 80 --use_vllm --prompt_tokens 16000",
        "--num_gpus 8 --gpu_memory 40 --use_vllm --vllm_gpu_memory_utilization 0.03 --deepspeed zero3",
        f"{EASY_R1} --gradient_accumulation_steps 512 --max_running_completions 2560 --gpu_memory 40",
    ],
)
def test_each_change_that_is_offered_fits_and_none_of_its_flags_is_spare(plan, flags):
    first = plan(flags)
    assert not first["fits"] and len(first["changes"]) > 1
    for change in first["changes"]:
        again = plan(f"{flags} {change['flags']}")
        assert again["fits"] and again["peak_gb"] == pytest.approx(change["peak_gb"])
    words = first["changes"][0]["flags"].split(" --")
    assert not any(plan(f"{flags} {' --'.join(words[:count])}")["fits"] for count in range(1, len(words)))


@pytest.mark.parametrize(
    ("flags", "billions"),
    [("--num_gpus 4 --deepspeed zero3", 4.264), ("--num_gpus 1 --use_peft --dtype bfloat16", 6.525)],
    ids=["the fused projections", "all that has an adapter"],
)
def test_recorded_decoding_holds_a_16_bit_copy_while_sampling(plan, flags, billions):
    recorded, eager = (plan(f"{flags} --decoding {mode}")["phases"] for mode in ("auto", "eager"))
    assert recorded["sampling"]["weights"] - eager["sampling"]["weights"] == pytest.approx(2 * billions, rel=0.02)
    assert recorded["update"]["weights"] == eager["update"]["weights"]
    assert recorded["update"]["runtime"] > eager["update"]["runtime"]


def test_vllm_must_fit_in_its_share(plan, tmp_path, capsys):
    flags = "--num_gpus 8 --gpu_memory 80 --deepspeed zero3 --use_vllm --vllm_gpu_memory_utilization"
    starved = plan(f"{flags} 0.015")
    assert starved["peak_gb"] < starved["device_gb"] and not starved["fits"] and plan(f"{flags} 0.3")["fits"]
    assert 2 * BILLIONS < starved["vllm_needs_gb"] < 20
    assert starved["changes"][0]["flags"] == "--vllm_gpu_memory_utilization 0.22"
    assert plan(f"{flags} 0.1 --vllm_tensor_parallel_size 4")["fits"]
    assert main(["plan", f"--model_name_or_path={tmp_path}/7b", *flags.split(), "0.015"]) == 0
    assert "vLLM's share is 1.3 GB" in capsys.readouterr().out


def test_a_large_batch_needs_no_more_than_a_small_one_unless_its_slots_are_fixed(plan):
    large, larger = (plan(f"{EASY_R1} --gradient_accumulation_steps {prompts}") for prompts in (512, 4096))
    assert large["fits"] and large["peak_gb"] == larger["peak_gb"]
    fixed = plan(f"{EASY_R1} --gradient_accumulation_steps 4096 --max_running_completions 20000")
    assert not fixed["fits"] and fixed["changes"][0]["flags"].startswith("--max_running_completions")


def test_deepspeeds_gradients_take_the_dtype_of_their_sums(plan):
    config = '{"zero_optimization":{"stage":3}}'
    shipped, in_bf16 = (plan(f"--num_gpus 4 --deepspeed {name}")["phases"]["sampling"] for name in ("zero3", config))
    assert [shipped["gradients"], in_bf16["gradients"]] == pytest.approx([BILLIONS, BILLIONS / 2])
    whole = plan("--num_gpus 4 --deepspeed zero1_no_optimizer")["phases"]["sampling"]
    assert whole["gradients"] == pytest.approx(4 * BILLIONS)


def test_nothing_is_offered_that_training_would_refuse(plan):
    offered = str(plan("--gpu_memory 24 --sync_ref_model --fp16 --generation_batch_size 2")["changes"])
    assert "zero3_offload" in offered and not any(flag in offered for flag in ("peft", "pure_bf16", "num_gpus"))


def test_without_data_the_limits_give_the_prompts_length(plan):
    lengths = [plan(flags)["prompt_tokens"] for flags in ("--max_pixels 78400", "--max_pixels 78400 --max_frames 64")]
    assert lengths == [100 + 64, 32 * 100 + 64]


def test_the_text_names_every_part_and_says_that_gpu_figures_are_estimates(checkpoint, capsys):
    assert main(["plan", f"--model_name_or_path={checkpoint()}", "--num_gpus=2", "--gpu_memory=24"]) == 0
    out = capsys.readouterr().out
    for said in ("weights", "gradients", "optimizer", "reference", "activations", "logits", "KV cache", "assumed"):
        assert said in out
    assert "It fits in 2 × 24 GiB" in out and "GPU figures are estimates" in out


@pytest.mark.parametrize("family", [*SHARED_FAMILIES, *EXPERT_FAMILIES, "llama", "gemma2", "llava"])
def test_prompts_are_measured_on_the_data(checkpoint, tmp_path, capsys, family):
    sizes = [[]] * 2 if family in ("llama", "gemma2") else data.MIXED_SIZES
    given = [f"--dataset_name={data.write_r1v_file(tmp_path, sizes)}", "--question_template={question}", "--json"]
    assert main(["plan", f"--model_name_or_path={checkpoint(family)}", *given]) == 0
    encoder = find_checkpoint(checkpoint(family)).encoder()
    longest = max(len(encoder.encode(**row)) for row in data.r1v_rows(sizes))
    assert json.loads(capsys.readouterr().out)["prompt_tokens"] == longest


def test_a_runs_own_settings_give_its_number_of_trained_parameters(checkpoint, tmp_path, capsys):
    given = [f"--model_name_or_path={checkpoint()}", f"--dataset_name={data.write_r1v_file(tmp_path / 'd', [[]])}"]
    assert (
        main(
            [
                "sft",
                *given,
                "--use_peft",
                "--lora_modules_to_save=lm_head",
                "--max_steps=1",
                f"--output_dir={tmp_path}/run",
            ]
        )
        == 0
    )
    capsys.readouterr()
    assert main(["plan", f"--config={tmp_path}/run/run.json", "--json"]) == 0
    trained = json.loads((tmp_path / "run" / "run.json").read_text())["summary"]["trainable_parameters"]
    assert json.loads(capsys.readouterr().out)["phases"]["update"]["optimizer"] == pytest.approx(8e-9 * trained)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num_gpu 2", "Did you mean --num_gpus?"),
        ("--gpu_memory 0", "--gpu_memory must be above 0"),
        ("--deepspeed mine/zero3.json", "does not exist. Give a file, or one of zero1_no_optimizer, zero2,"),
        ("--num_gpus 8 --ulysses_size 8", "use one of 1, 2, 4"),
        ("--load_in_4bit", "need --use_peft"),
        ("--use_peft --lora_target_modules q_prj", "matches no layer"),
        ("--use_peft --lora_target_modules *proj", "neither a name nor a regular expression"),
        ("--num_gpus 2 --ulysses_size 2 --share_prompt false", "takes the unshared path"),
        ("--max_frames 1", "--max_frames must be at least 2"),
    ],
)
def test_a_mistake_is_named(checkpoint, capsys, flags, message):
    assert main(["plan", f"--model_name_or_path={checkpoint()}", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_teacher_takes_room_while_it_scores_and_leaves_its_head(plan, tmp_path):
    qwen2_5_vl("32B").save_pretrained(tmp_path / "32b")
    flags, weights, head = f"--trainer distill --teacher_model_name_or_path={tmp_path}/32b", 66.905, 1.557

    def of_the_teacher(more):
        phases = plan(f"{flags} --num_gpus 4 {more}")["phases"]
        assert "reference" not in phases
        return pytest.approx([phases[name]["teacher"] for name in ("teacher", "update")], abs=0.01)

    assert of_the_teacher("") == [weights + head, head]
    assert of_the_teacher("--divergence sampled") == [weights, 0]
    assert of_the_teacher("--offload_teacher false") == [weights, weights]
    assert of_the_teacher("--deepspeed zero3") == [weights / 4 + head] * 2
