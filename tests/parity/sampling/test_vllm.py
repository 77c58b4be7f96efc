"""The real vLLM engine. It takes over its process, so each test starts its own."""

import importlib.metadata
import json
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

from open_r1.cli import main
from open_r1.data.videos import VideoSettings
from open_r1.modeling.rows import load_row
from open_r1.runs.saved_model import find_checkpoint
from open_r1.sampling.settings import SamplingSettings
from open_r1.sampling.vllm.overlap import ServerOverlap
from open_r1.sampling.vllm.requests import VLLMSampler
from open_r1.sampling.vllm.server import ServedVLLM, wait_for_server
from open_r1.sharing.head import HeadSettings
from open_r1.sharing.scoring import prepare_model, score
from open_r1.utils.processes import ONE_PROCESS
from tests.parity.trainer.test_video import mixed_rows
from tests.support import data, plain
from tests.support.checkpoints import TEXT_FAMILIES, VIDEO_FAMILIES, load
from tests.support.encoding import encoder_for
from tests.support.launching import SMALL_RUN, case, environment_with, free_port, run, train_under
from tests.support.published import PUBLISHED
from tests.support.training import metrics, rollouts
from tests.support.videos import write_mixed_rows

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

SIZES = [[(84, 56)], [], [(56, 112), (300, 200)], [(2000, 30)]]
THREE_STEPS = ["--use_vllm=true", "--max_steps=3", "--learning_rate=1e-3", "--max_pixels=9000", "--bf16=false"]
IN_16_BITS = ("qwen3_5", "qwen3_5_moe")  # vLLM's delta nets take nothing else
TWO_WAY = ("gemma3", "gemma4-moe")  # whose images vLLM reads one way on a CPU
ON_EXPERTS = "--lora_target_parameters experts.gate_up_proj experts.down_proj"
OTHER_BUDGET = "--min_pixels=4000"  # 140 tokens for an image of Gemma 4, whose config says 70
ON_CPU = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1", "EXTRA_PATH": "tests/support/vllm_on_cpu"}
ON_GPU = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")}
HERE = ON_GPU if torch.cuda.is_available() else ON_CPU


def write_rows(folder, family="qwen2_vl"):
    is_blind = family in TEXT_FAMILIES or (family in TWO_WAY and HERE is ON_CPU)
    most_images = 0 if is_blind else 1 if family == "llava_onevision" else 2
    return data.write_r1v_file(folder / "data", [own[::-1][:most_images] for own in SIZES])


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """Or every tiny checkpoint would leave a model folder in the user's."""
    if "VLLM_CACHE_ROOT" not in os.environ:
        monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.getbasetemp() / "vllm"))


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="starts a CPU engine")
def test_an_engine_takes_one_lazy_stream_and_has_the_same_cache_key_at_every_start(checkpoint):
    command = ["python", "tests/support/vllm_engine.py", checkpoint(wide=True)]
    outputs = [run(command, PYTHONHASHSEED=seed, **HERE)[0] for seed in "12"]
    first, second = (json.loads(out.partition("REPORT")[2].splitlines()[0]) for out in outputs)
    assert first["key"] == second["key"] and first["calls"] == 1 and first["most_held"] <= 2
    assert list(Path(os.environ["VLLM_CACHE_ROOT"]).glob("open-r1-models-*/*/config.json"))  # after both have closed


def test_the_dropped_share_is_over_all_ranks_and_passes(checkpoint, rows, tmp_path):
    """With a bound of 1, rounding alone drops tokens. In this mode, and with no group skipped, TRL counts them too."""
    given = [*THREE_STEPS, "--per_device_train_batch_size=2", "--max_tokens_per_pass=20"]
    given += ["--vllm_importance_sampling_mode=token_mask", "--vllm_importance_sampling_clip_max=1"]
    _, err = train_under("ddp", checkpoint(wide=True), rows, tmp_path / "run", *given, **HERE)
    for log in metrics(tmp_path / "run"):
        assert log["vllm/dropped_ratio"] == pytest.approx(log["sampling/frac_modified_importance_sampling_ratio"])
    assert err.count("the importance correction (token_mask) dropped") == 1


@pytest.mark.parametrize(
    ("engine", "family", "flags"),
    [
        case("single", "qwen2_vl", "--vllm_device=cuda:7 --top_k=20 --top_p=0.9"),
        case("single", "qwen2_5_vl", "--use_peft --lora_dropout=0 --temperature=0.7 --learning_rate=0.01"),
        case("single", "qwen3_vl", "--do_eval --eval_dataset_name=ROWS --held_out_overlap=keep"),
        *(
            case("single", family, "")
            for family in ("idefics3", "internvl", "llava_onevision", "qwen3", "qwen3_vl_moe")
        ),
        *(case("single", family, "") for family in PUBLISHED if family not in IN_16_BITS),
        case("single", "gemma4", OTHER_BUDGET),
        case("single", "qwen2_vl", "--use_peft --lora_dropout=0 --learning_rate=0.01 --use_dora --load_in_4bit"),
        case("single", "qwen3_vl_moe", f"--use_peft --lora_dropout=0 --learning_rate=0.03 {ON_EXPERTS}"),
        case("ddp", "qwen2_vl", ""),
        case("zero3", "qwen2_vl", ""),
        case("zero3", "qwen2_vl", "--use_peft --lora_dropout=0 --learning_rate=0.01"),
        case("fsdp2_full_shard", "qwen2_vl", ""),
        case("fsdp2_full_shard", "qwen2_vl", "--use_peft --lora_dropout=0 --learning_rate=0.01"),
    ],
)
def test_vllm_follows_the_policy(checkpoint, tmp_path, engine, family, flags):
    """Every step sees the same images again, in mixed sizes, through a vision tower that is being trained."""
    rows = write_rows(tmp_path, family)
    batch = f"--per_device_train_batch_size={4 if engine == 'single' else 2}"
    given = [own for own in THREE_STEPS if not (family in TEXT_FAMILIES and "pixels" in own)]
    given += [batch, *flags.replace("ROWS", rows).split()]
    _, err = train_under(engine, checkpoint(family, wide=True), rows, tmp_path / "run", *given, **HERE)
    logs = metrics(tmp_path / "run")
    assert len(logs) == 3 and all(log["vllm/logprob_gap"] < 1e-4 for log in logs) and logs[2]["kl"] > 1e-3
    assert all(log["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-3) for log in logs)
    assert err.count("vLLM runs beside the trainer") == 1 and "Likely causes" not in err
    assert len({str(record["completion_ids"]) for record in rollouts(tmp_path / "run")}) > 20


@pytest.mark.parametrize(("family", "rows"), [("qwen3_5", "videos"), ("qwen3_5", "turns"), ("qwen3_5_moe", "images")])
def test_vllm_follows_a_policy_with_delta_nets(checkpoint, caller, tmp_path, family, rows):
    """The policy moves far more than the gap, so stale weights would show."""
    given, folder = [*THREE_STEPS, "--bf16=true", "--per_device_train_batch_size=4"], checkpoint(family, wide=True)
    file = write_mixed_rows(tmp_path / "data")[0] if rows == "videos" else write_rows(tmp_path)
    if rows == "turns":
        folder = caller(family, wide=True)
        given += ["--tools=zoom", "--max_turns=3", "--max_turn_length=8", "--max_completion_length=500"]
    train_under("single", folder, file, tmp_path / "run", *given, **HERE)
    logs = metrics(tmp_path / "run")
    assert all(log["vllm/logprob_gap"] < 0.05 for log in logs) and logs[2]["kl"] > 0.2


@pytest.mark.parametrize("family", [family for family in VIDEO_FAMILIES if family not in IN_16_BITS])
def test_vllm_sees_the_same_frames_at_the_same_times(checkpoint, tmp_path, family):
    given = [*THREE_STEPS, "--max_steps=2", "--per_device_train_batch_size=4", "--max_frames=10"]  # 1.2 s apart
    rows = write_mixed_rows(tmp_path / "data")[0]
    train_under("single", checkpoint(family, wide=True), rows, tmp_path / "run", *given, **HERE)
    assert [log["vllm/logprob_gap_max"] < 1e-3 for log in metrics(tmp_path / "run")] == [True, True]


@pytest.mark.parametrize(
    ("engine", "family", "flags"),
    [
        case("single", "qwen2_vl", "--do_eval --eval_dataset_name=ROWS --held_out_overlap=keep"),
        case("single", "qwen3_vl", "--use_peft --lora_dropout=0 --learning_rate=0.01"),
        *(case("single", family, "") for family in ("idefics3", "internvl", "glm4v")),
        case("single", "gemma4", OTHER_BUDGET),
        case("zero3", "qwen2_5_vl", ""),
    ],
)
def test_vllm_follows_the_policy_through_its_turns(caller, tmp_path, engine, family, flags):
    rows = data.write_r1v_file(tmp_path / "data", data.ONE_IMAGE_EACH)
    given = [*THREE_STEPS, "--max_steps=2", "--per_device_train_batch_size=2", *flags.replace("ROWS", rows).split()]
    given += ["--tools=zoom", "--max_turns=3", "--max_turn_length=8", "--max_completion_length=500"]
    train_under(engine, caller(family, wide=True), rows, tmp_path / "run", *given, **HERE)
    assert [log["vllm/logprob_gap_max"] < 1e-3 for log in metrics(tmp_path / "run")] == [True, True]
    assert any(turn["images"] for record in rollouts(tmp_path / "run") for turn in record["turns"])


@pytest.mark.parametrize(
    ("engine", "family", "flags"),
    [
        case("single", "qwen2_5_vl", "--keep_images=2 --use_peft --learning_rate=0.01"),
        case("single", "idefics3", "--history_func=tests.support.games:two_rounds"),
        case("zero3", "qwen3_vl", "--keep_images=1"),
    ],
)
def test_vllm_samples_each_turn_in_its_window(checkpoint, tmp_path, engine, family, flags):
    rows = data.write_r1v_file(tmp_path / "data", [[(84, 56)], []] * 2)
    given = [*THREE_STEPS, "--max_steps=2", "--environment=tests.support.games:Maze", *flags.split()]
    given += ["--max_turns=5", "--max_turn_length=3", "--max_completion_length=500"]
    train_under(engine, checkpoint(family, wide=True), rows, tmp_path / "run", *given, **HERE)
    assert [log["vllm/logprob_gap_max"] < 1e-3 for log in metrics(tmp_path / "run")] == [True, True]
    assert max(sum(len(turn["images"]) for turn in one["turns"]) for one in rollouts(tmp_path / "run")) > 3


@pytest.mark.parametrize("engine", [case(name) for name in ("single", "zero3", "fsdp2_full_shard")])
def test_vllm_follows_an_adapter_in_bf16(checkpoint, rows, tmp_path, engine):
    given = [*THREE_STEPS, "--bf16=true", "--use_peft", "--learning_rate=0.02", "--per_device_train_batch_size=2"]
    train_under(engine, checkpoint(wide=True), rows, tmp_path / "run", *given, **HERE)
    logs = metrics(tmp_path / "run")
    assert all(log["vllm/logprob_gap"] < 0.05 for log in logs) and logs[2]["kl"] > 0.2


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        case("single", "--eval_strategy=steps --eval_steps=2 --eval_dataset_name=ROWS --held_out_overlap=keep"),
        case("zero3", ""),
        case("single", "--environment=tests.support.games:Maze --max_turn_length=5 --max_completion_length=500"),
    ],
)
def test_completions_that_an_update_interrupts_go_on_where_they_were(checkpoint, rows, tmp_path, engine, flags):
    """With no learning, every stale token's log-prob is the trainer's. With it, every fresh one's still is."""
    given = [*THREE_STEPS, "--max_steps=5", "--max_completion_length=24", "--max_staleness=2"]
    given += flags.replace("ROWS", rows).split()
    for rate in ("0", "1e-3"):
        train_under(engine, checkpoint(wide=True), rows, tmp_path / rate, *given, f"--learning_rate={rate}", **HERE)
        logs = metrics(tmp_path / rate)
        assert all(log.get("vllm/logprob_gap_max", 0) < 1e-3 for log in logs)
        assert (max(log["staleness/logprob_gap"] for log in logs) < 1e-4) == (rate == "0")
        assert any(0 < log["staleness/mean"] < log["staleness/max"] <= 2 for log in logs)


def test_a_stale_encoder_cache_would_show(checkpoint, rows, tmp_path):
    given = [*THREE_STEPS, "--per_device_train_batch_size=4"]
    _, err = train_under(
        "single", checkpoint(wide=True), rows, tmp_path / "run", *given, FAULT="stale_images:2:0", **HERE
    )
    assert [log["vllm/logprob_gap"] > 1e-3 for log in metrics(tmp_path / "run")] == [False, True, False]
    assert "Step 2: vLLM's log-probs are" in err


def test_a_resumed_run_samples_what_a_straight_one_does(checkpoint, rows, tmp_path):
    model, given = checkpoint(wide=True), [*THREE_STEPS, "--save_steps=1"]
    train_under("single", model, rows, tmp_path / "straight", *given, **HERE)
    resume = f"--resume_from_checkpoint={tmp_path / 'straight' / 'checkpoint-1'}"
    train_under("single", model, rows, tmp_path / "run", *given, resume, **HERE)
    assert rollouts(tmp_path / "run") == rollouts(tmp_path / "straight")


@pytest.mark.parametrize("family", ["qwen2_vl", "llava_onevision"])
def test_eval_gives_transformers_greedy_answers_for_a_model_and_an_adapter(checkpoint, tmp_path, family):
    model, adapter, rows = checkpoint(family, wide=True), tmp_path / "adapter", write_rows(tmp_path, family)
    lora = [
        f"--model_name_or_path={model}",
        f"--output_dir={adapter}",
        "--use_peft",
        "--max_steps=2",
        "--learning_rate=0.05",
    ]
    assert main(["grpo", f"--dataset_name={rows}", *lora, *SMALL_RUN]) == 0
    given = ["eval", "--model_name_or_path", model, str(adapter), f"--dataset_name={rows}", "--max_pixels=9000"]
    given += ["--max_completion_length=8", "--question_template=direct"]
    assert main([*given, f"--output_dir={tmp_path / 'plain'}"]) == 0
    out, _ = run(["python", "-m", "open_r1", *given, f"--output_dir={tmp_path / 'vllm'}", "--use_vllm", "true"], **HERE)
    ours, theirs = (
        [data.read_jsonl(f) for f in sorted(tmp_path.glob(f"{n}/*/predictions.jsonl"))] for n in ("plain", "vllm")
    )
    assert ours == theirs and ours[0] != ours[1] and all(line.startswith("|") for line in out.splitlines())


def test_vllm_ends_a_completion_at_the_models_context(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("llama", wide=True), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 64}))
    file = data.write_jsonl(tmp_path / "rows.jsonl", [{"problem": "x" * n, "solution": "1"} for n in (1, 9)])
    given = ["--max_steps=1", "--max_completion_length=100", '--generation_kwargs={"min_new_tokens": 100}']
    given += ["--per_device_train_batch_size=2", "--question_template={question}"]
    train_under("single", model, file, tmp_path / "run", *given, **HERE)
    rooms = {record["row"]: len(record["completion_ids"]) for record in rollouts(tmp_path / "run")}
    assert 64 > rooms[0] > rooms[1] and metrics(tmp_path / "run")[0]["completions/clipped_ratio"] == 1


def test_eval_takes_the_budget_that_gemma_4_was_trained_with(checkpoint, rows, tmp_path):
    """It is in the saved processor, and not in the config. A prompt of other tokens would stop the run."""
    given = [f"--dataset_name={rows}", f"--output_dir={tmp_path / 'run'}", "--max_steps=1", OTHER_BUDGET, *SMALL_RUN]
    assert main(["grpo", f"--model_name_or_path={checkpoint('gemma4', wide=True)}", *given]) == 0
    assert encoder_for(str(tmp_path / "run")).image_limits() == {"max_soft_tokens": 140}
    given = [f"--model_name_or_path={tmp_path / 'run'}", f"--dataset_name={rows}", f"--output_dir={tmp_path / 'eval'}"]
    run(["python", "-m", "open_r1", "eval", *given, "--max_completion_length=4", "--use_vllm", "true"], **HERE)
    assert len(data.read_jsonl(tmp_path / "eval" / "predictions.jsonl")) == len(SIZES)


@contextmanager
def served(model, **environment):
    port = free_port()
    small = ["--dtype=float32", "--enforce-eager", f"--kv-cache-memory-bytes={64 << 20}", "--max-num-seqs=16"]
    on_cpu = {} if torch.cuda.is_available() else {"WEIGHT_TRANSFER": ""}
    given = environment_with(MODEL=model, SERVER_PORT=port, CONTEXT_LENGTH="1024", **HERE | on_cpu | environment)
    server = psutil.Popen(
        ["bash", "run_scripts/vllm_server.sh", *small], cwd=data.ROOT, env=given, stdout=subprocess.DEVNULL
    )
    try:
        for _ in range(60):
            assert server.poll() is None, "the server has exited"
            with suppress(ValueError):
                wait_for_server(f"http://127.0.0.1:{port}", 4)
                break
        yield port
    finally:
        for process in [*server.children(recursive=True), server] if server.poll() is None else ():
            process.kill()


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl", "glm4v", "gemma4"])
def test_a_server_samples_from_the_trainers_prompts_and_pixels(checkpoint, family):
    """The limits differ from those of the served checkpoint, and Gemma 4's spans include its marks."""
    assert importlib.metadata.version("vllm")  # the server and TRL look for it, and a CPU build may have another name
    folder = checkpoint(family, wide=True)
    model, encoder = load(folder)[0], encoder_for(folder, min_pixels=4000, max_pixels=9000)
    rows = data.rows(SIZES[:3])
    prompts = [encoder.encode(row["prompt"], row["images"]) for row in rows]
    settings = SamplingSettings(6, encoder.end_token_ids(model.generation_config), encoder.placeholder_ids, top_k=20)
    with served(folder) as port:
        server = ServedVLLM(f"http://127.0.0.1:{port}", 0, ONE_PROCESS, model.config, encoder.image_limits())
        groups = (sampler := VLLMSampler(settings, server)).sample(None, prompts, count=3)
        overlap = ServerOverlap(sampler, None, server)
        started = overlap.start(prompts, 3, seeds=[1, 2, 3])
        with overlap.between_requests(step=1):
            server.forget()
        groups += overlap.finish(None, started, ())
        overlap.close()
        for needs, message in (
            (("processed_logprobs", 10), "--logprobs-mode"),
            (("raw_logprobs", 5000), "--max-model-len"),
        ):
            with pytest.raises(ValueError, match=message):
                server.check(*needs)
    for row, group in zip(rows * 2, groups, strict=True):
        assert len(group.completions) == 3
        for ids, log_probs in zip(group.completions, group.log_probs, strict=True):
            assert log_probs == pytest.approx(plain.log_probs(model, encoder.processor, row, ids)[0].tolist(), abs=1e-4)


def test_a_server_samples_from_the_trainers_frames(checkpoint, tmp_path):
    folder = checkpoint("qwen2_5_vl", wide=True)
    model, encoder = load(folder)[0], find_checkpoint(folder).encoder(video=VideoSettings(max_frames=10))
    prompts = [load_row(example, encoder, []).prompt for example in mixed_rows(tmp_path)[0]]
    settings = SamplingSettings(6, encoder.end_token_ids(model.generation_config), encoder.placeholder_ids)
    with served(folder) as port:
        server = ServedVLLM(f"http://127.0.0.1:{port}", 0, ONE_PROCESS, model.config, encoder.image_limits())
        groups = VLLMSampler(settings, server).sample(None, prompts, count=2)
    prepare_model(model, None)
    for group in groups:
        for ours, theirs in zip(score(model, [group], None, HeadSettings()).log_probs, group.log_probs, strict=True):
            assert ours[: len(theirs)].tolist() == pytest.approx(theirs, abs=1e-4)


def recipe(script, model, rows, folder, **environment):
    given = {"MODEL": model, "DATASET": rows, "OUTPUT_DIR": str(folder), "MASTER_PORT": free_port(), "DEEPSPEED": ""}
    flags = [*SMALL_RUN, *THREE_STEPS, "--attn_implementation=sdpa", "--per_device_train_batch_size=1"]
    run(["bash", f"run_scripts/{script}.sh", *flags], **given | HERE | {"NPROC_PER_NODE": "1"} | environment)
    assert all(log["vllm/logprob_gap"] < 1e-3 for log in metrics(folder)) and metrics(folder)[2]["kl"] > 1e-3
    settings = json.loads((folder / "run.json").read_text())
    assert settings["vllm_importance_sampling_mode"] == "token_truncate"
    return settings


def test_the_colocated_recipe(checkpoint, rows, tmp_path):
    assert recipe("grpo_vllm", checkpoint(wide=True), rows, tmp_path / "run", SLEEP="false")["use_vllm"]


@pytest.mark.gpu
def test_an_engine_that_sleeps_wakes_with_the_current_weights(checkpoint, rows, tmp_path):
    assert recipe("grpo_vllm", checkpoint(wide=True), rows, tmp_path / "run")["vllm_enable_sleep_mode"]


needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.mark.gpu
@needs_two_gpus
def test_tensor_parallelism(checkpoint, rows, tmp_path):
    recipe("grpo_vllm", checkpoint(wide=True), rows, tmp_path / "run", NPROC_PER_NODE="2", TENSOR_PARALLEL_SIZE="2")


@pytest.mark.gpu
@needs_two_gpus
def test_a_server_follows_the_policy(checkpoint, rows, tmp_path):
    first, second = ON_GPU["CUDA_VISIBLE_DEVICES"].split(",")[:2]
    with served(model := checkpoint(wide=True), CUDA_VISIBLE_DEVICES=second) as port:
        recipe("grpo_vllm_server", model, rows, tmp_path / "run", SERVER_PORT=port, CUDA_VISIBLE_DEVICES=first)


def test_a_student_samples_with_vllm(checkpoint, rows, tmp_path):
    given = [*THREE_STEPS, "--teacher_hint=It is {solution}.", "--divergence=sampled"]
    train_under("single", checkpoint(wide=True), rows, tmp_path / "run", *given, COMMAND="distill", **HERE)
    logs = metrics(tmp_path / "run")
    assert len(logs) == 3 and all(log["vllm/logprob_gap"] < 1e-4 and log["grad_norm"] > 0 for log in logs)


def test_ppo_samples_with_vllm(checkpoint, rows, tmp_path):
    given = [*THREE_STEPS, "--per_device_train_batch_size=2", "--num_mini_batches=2"]
    train_under("single", checkpoint(wide=True), rows, tmp_path / "run", *given, COMMAND="ppo", **HERE)
    logs = metrics(tmp_path / "run")
    assert len(logs) == 3 and all(log["vllm/logprob_gap"] < 1e-4 for log in logs) and abs(logs[2]["kl"]) > 1e-3
