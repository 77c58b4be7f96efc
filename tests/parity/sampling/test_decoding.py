"""Recorded decoding against eager decoding, on the CPU's tape."""

import functools
import json

import pytest
import torch
import transformers

from open_r1.cli import main
from open_r1.modeling.adapters import quantization
from open_r1.sampling import decoding
from open_r1.sampling.layers import FusedLinear
from open_r1.sampling.recording import TapeRecorder, unrecorded
from open_r1.sampling.rows import Rules
from open_r1.sampling.steps import LaidOut
from open_r1.sampling.weights import DecodingCopy
from open_r1.utils.patching import replaced
from tests.support import data
from tests.support.decoding import (
    FAMILIES,
    FELL_BACK,
    Policy,
    add_adapter,
    entropies,
    small_pages,
    tokens,
    without_the_check,
)
from tests.support.launching import small_run
from tests.support.training import completions, rollouts

UPDATES = ["--max_steps=3", "--learning_rate=0.02", "--max_completion_length=12", "--save_strategy=no"]
LORA = "--use_peft"


@pytest.fixture
def recordings(monkeypatch):
    """Makes pages small, and lists the rows of each step that is recorded."""
    small_pages(monkeypatch)
    sizes = []

    def record(self, step, right=TapeRecorder.record):
        result, replay = right(self, step)
        sizes.append(len(result))
        return result, replay

    monkeypatch.setattr(TapeRecorder, "record", record)
    return sizes


def assert_same_samples(policy, caplog, mode="graph", **options):
    recorded, eager = (policy.sample(policy.sampler(decoding, **options)) for decoding in (mode, "eager"))
    assert FELL_BACK not in caplog.text
    assert tokens(recorded) == tokens(eager) and len(set(map(len, tokens(eager)))) > 3
    torch.testing.assert_close(entropies(recorded), entropies(eager), rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_samples_the_same_through_several_buckets(checkpoint, family, recordings, caplog):
    assert_same_samples(Policy(checkpoint(family)), caplog)
    first, *later = recordings
    assert later and later[-1] <= first / 2


@pytest.mark.parametrize(
    "adapter",
    [
        {"use_rslora": True},
        {"use_dora": True},
        {"use_dora": True, "target_modules": ["k_proj", "down_proj"], "r": 3},
        {"target_modules": ["q_proj", "up_proj"], "lora_bias": True},
        {"target_modules": ["v_proj", "embed_tokens"], "modules_to_save": ["lm_head", "post_attention_layernorm"]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_adapters_are_computed_in_a_copy(checkpoint, adapter, caplog):
    policy = Policy(checkpoint("qwen2_5_vl"))
    adapted = add_adapter(policy.model, **adapter)
    before = {name: weight.clone() for name, weight in adapted.state_dict().items()}
    assert_same_samples(policy, caplog, fp32_head=True)
    torch.testing.assert_close(adapted.state_dict(), before, rtol=0, atol=0)


def test_an_adapter_on_experts_is_decoded_eagerly_from_the_start(checkpoint, recordings, caplog):
    policy = Policy(checkpoint("qwen3_vl_moe"))
    add_adapter(policy.model, target_modules=[], target_parameters=["mlp.experts.gate_up_proj"])
    policy.sample(policy.sampler("auto", max_new_tokens=40, min_new_tokens=8), 1)
    assert not recordings and FELL_BACK not in caplog.text
    with pytest.raises(ValueError, match="--decoding graph cannot be honoured"):
        policy.sample(policy.sampler("graph"))


def test_4_bit_weights_are_dequantized_once(checkpoint, caplog):
    pytest.importorskip("bitsandbytes")
    policy = Policy(checkpoint(wide=True), quantization_config=quantization(4, "float32"))
    for module in add_adapter(policy.model).modules():
        module.support_avx512bf16_for_cpu = False
    assert_same_samples(policy, caplog)


def test_dynamic_rope_is_recorded_below_its_limit_and_decoded_eagerly_beyond_it(checkpoint, caplog):
    config = transformers.AutoConfig.from_pretrained(checkpoint("llama"))
    config.rope_parameters |= {"rope_type": "dynamic", "factor": 2.0}
    assert_same_samples(Policy(checkpoint("llama"), config=config), caplog)
    config.max_position_embeddings = 30
    policy = Policy(checkpoint("llama"), config=config)
    policy.sample(policy.sampler("graph"))
    assert "makes the host read a tensor" in caplog.text


def test_a_rotary_kernel_that_cannot_broadcast_is_recorded(checkpoint, monkeypatch, caplog):
    """transformers may swap such a kernel in on a GPU."""

    def rotate(query, key, cos, sin):
        assert query.size(2) == key.size(2) == cos.size(1) and key.numel()
        return original(query, key, cos, sin)

    policy, code = Policy(checkpoint("llama")), transformers.models.llama.modeling_llama
    original = code.apply_rotary_pos_emb
    monkeypatch.setattr(code, "apply_rotary_pos_emb", rotate)
    assert_same_samples(policy, caplog)


@pytest.mark.parametrize("outputs", [(1024, 65), (8, 8)], ids=["packed", "small"])
def test_fused_layers_give_each_layers_output(outputs):
    layers = [torch.nn.Linear(256, size, bias=has_bias) for size, has_bias in zip(outputs, (False, True), strict=True)]
    hidden = torch.randn(1, 5, 256)
    with torch.no_grad():
        fused = FusedLinear([layer.weight for layer in layers], [layer.bias for layer in layers], torch.float32)
        _, replay = TapeRecorder().record(lambda: fused(hidden))
        hidden.normal_()
        torch.testing.assert_close(replay(), torch.cat([layer(hidden) for layer in layers], dim=-1))


def test_the_tape_replays_every_form_of_an_op():
    values, rows = torch.randn(3, 4), torch.tensor([2, 0])

    def step():
        table = torch.add(values, 2, alpha=3).div(2, rounding_mode="floor").double().T.contiguous()
        table[:, rows] = table[:, :2] * 0.5
        return table.add_(1)

    _, replay = TapeRecorder().record(step)
    values.normal_()
    assert torch.equal(replay(), step())


def test_auto_records_on_a_cpu_only_once_completions_turn_out_long(checkpoint, recordings, caplog):
    policy = Policy(checkpoint())
    policy.sample(policy.sampler("auto", max_new_tokens=16))
    policy.sample(policy.sampler("auto", max_new_tokens=512, eos_token_id=tuple(range(263)), min_new_tokens=0))
    assert not recordings
    assert_same_samples(policy, caplog, "auto", max_new_tokens=40)
    assert recordings


def test_the_tape_calls_an_unrecorded_function_anew():
    values, length = torch.arange(5.0), [2]
    _, replay = TapeRecorder().record(lambda: unrecorded(lambda x: x[: length[0]].sum())(values * 2) + 1)
    length[0] = 4
    assert replay() == 13


# Faults


def bake_the_position_in(monkeypatch):
    def step(self, model, right=LaidOut.step):
        baked = torch.tensor(self.rows.positions.tolist()) if isinstance(model, DecodingCopy) else self.rows.positions
        with replaced(self.rows, positions=baked):
            return right(self, model)

    monkeypatch.setattr(LaidOut, "step", step)


def keep_the_first_weights(monkeypatch):
    make, made = decoding.DecodingCopy, []
    monkeypatch.setattr(
        decoding, "DecodingCopy", lambda *given: made[0] if made else made.append(make(*given)) or made[0]
    )


def read_on_the_host(monkeypatch):
    monkeypatch.setattr(Rules, "choose", lambda *given, right=Rules.choose: (given[2].max().item(), right(*given))[1])


def run_out_of_memory_for_the_copy(monkeypatch):
    def copy(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(decoding, "DecodingCopy", copy)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (bake_the_position_in, "from an eager step's"),
        (read_on_the_host, "makes the host read a tensor"),
        (run_out_of_memory_for_the_copy, "does not fit"),
    ],
)
def test_a_recording_that_fails_warns_once_and_changes_no_token(
    checkpoint, fault, cause, recordings, monkeypatch, caplog
):
    policy = Policy(checkpoint())
    expected, sampler = tokens(policy.sample(policy.sampler("eager"))), policy.sampler("graph")
    fault(monkeypatch)
    assert tokens(policy.sample(sampler)) == tokens(policy.sample(sampler)) == expected
    assert caplog.text.count(FELL_BACK) == 1 and cause in caplog.text


# In the commands


@pytest.fixture(scope="module")
def run(checkpoint, tmp_path_factory):
    """Runs a command on a tiny model, and gives its output folder."""
    rows = data.write_r1v_file(tmp_path_factory.mktemp("data"), data.MIXED_SIZES)

    def command(name, flags, status=0):
        folder, training = tmp_path_factory.mktemp("run"), [*small_run(name), *UPDATES] * (name != "eval")
        given = [f"--model_name_or_path={checkpoint()}", f"--dataset_name={rows}", f"--output_dir={folder}"]
        assert main([name, *given, *training, *flags.split()]) == status
        return folder

    return command


@pytest.fixture(scope="module")
def eager_run(run):
    return functools.cache(lambda command, flags: run(command, f"{flags} --decoding=eager"))


@pytest.mark.parametrize(("command", "flags"), [("grpo", ""), ("grpo", LORA), ("ppo", "")])
def test_recorded_steps_follow_the_weights_through_updates(run, eager_run, command, flags, recordings, capsys):
    eager, recorded = eager_run(command, flags), run(command, f"{flags} --decoding=graph")
    assert completions(recorded) == completions(eager) and len(set(map(len, completions(eager)))) > 2
    assert len(recordings) > 3 and FELL_BACK not in capsys.readouterr().err
    in_force = [
        json.loads((run_folder / "run.json").read_text())["summary"]["sampling"] for run_folder in (eager, recorded)
    ]
    assert [sampling["decoding"] for sampling in in_force] == ["eager", "graph"]


@pytest.mark.parametrize(("fault", "first_wrong_step"), [(keep_the_first_weights, 2), (bake_the_position_in, 1)])
def test_that_comparison_shows_a_stale_weight_and_a_baked_in_position(
    run, eager_run, fault, first_wrong_step, monkeypatch
):
    fault(monkeypatch)
    without_the_check(monkeypatch)
    pairs = zip(rollouts(run("grpo", "--decoding=graph")), rollouts(eager_run("grpo", "")), strict=True)
    assert min(ours["step"] for ours, theirs in pairs if ours != theirs) == first_wrong_step


def test_eval_gives_the_same_answers_and_samples(run, recordings, capsys):
    flags = "--max_completion_length=12 --num_generations=3 --decoding="
    eager, recorded = (data.read_jsonl(run("eval", flags + mode) / "predictions.jsonl") for mode in ("eager", "graph"))
    assert recorded == eager and recordings and FELL_BACK not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("grpo", "--decoding=cuda", "--decoding cannot be cuda. Use one of auto, graph, eager"),
        ("grpo", "--decoding=graph --share_prompt=false", "sampling takes the unshared path"),
        ("ppo", "--decoding=graph --cache_implementation=static", "sampling takes the unshared path"),
        ("grpo", "--decoding=graph --use_vllm", "--decoding has no effect with --use_vllm"),
        ("grpo", "--speculation=ngram", "--speculation cannot be ngram. Use one of auto, lookup, none"),
        ("grpo", "--speculation=lookup --share_prompt=false", "--speculation cannot be honoured: sampling takes"),
        ("grpo", "--max_running_completions=0", "--max_running_completions must be at least 1, not 0"),
        ("grpo", "--max_running_completions=8 --use_vllm", "--max_running_completions has no effect with --use_vllm"),
        ("eval", "--speculation=none --use_vllm", "--speculation has no effect with --use_vllm"),
        ("eval", "--decoding=graph --share_prompt=false", "sampling takes the unshared path"),
        ("eval", "--decoding=eager --use_vllm", "no effect with --use_vllm"),
        ("plan", "--decoding=graph --deepspeed=zero3 --ds3_gather_for_generation=false", "gathers the weights anew"),
        ("plan", "--decoding=graph --use_peft --load_in_8bit", "--load_in_8bit looks for outliers"),
    ],
)
def test_what_cannot_be_recorded_is_refused_before_any_weights_load(
    run, no_weights_load, command, flags, message, capsys
):
    run(command, flags, status=2)
    assert message in capsys.readouterr().err
