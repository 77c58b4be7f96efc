"""Everything about vLLM that needs no engine. A plain transformers model stands behind the back end's interface."""

import importlib.util
import math
from dataclasses import replace
from types import SimpleNamespace

import peft
import pytest
import torch

from open_r1.cli import main
from open_r1.modeling.adapters import DEFAULT_LORA_TARGETS
from open_r1.rl import vllm_sampler
from open_r1.rl.losses import dropped_tokens
from open_r1.sampling.settings import SamplingSettings
from open_r1.sampling.vllm.colocated import EngineSettings, engine_arguments, load_all
from open_r1.sampling.vllm.requests import Response, VLLMSampler, build_request
from open_r1.sampling.vllm.server import image_spans
from open_r1.sampling.vllm.weights import policy_weights
from open_r1.trainer import GRPOConfig, Qwen2VLGRPOVLLMTrainer
from open_r1.utils.errors import UsageError
from tests.support import data, plain
from tests.support.checkpoints import SHARED_FAMILIES, load
from tests.support.encoding import encoder_for
from tests.support.launching import free_port
from tests.support.published import PUBLISHED
from tests.support.training import (
    SMALL_RUN,
    make_trainer,
    metrics,
    odd_rows_reward,
    perturb,
    rollouts,
    token_reward,
    train,
)

SETTINGS = SamplingSettings(7, eos_token_id=(1, 2), suppress_tokens=(3,), temperature=0.5)


@pytest.mark.parametrize("family", SHARED_FAMILIES)
def test_a_request_holds_a_whole_group_and_each_image_once_unexpanded(checkpoint, family):
    encoder, row = encoder_for(checkpoint(family), max_pixels=5000), data.rows()[2]
    prompt = encoder.encode(row["prompt"], row["images"])
    request = build_request(prompt, SETTINGS, count=8, seed=5)
    mark = encoder.tokenizer.boi_token_id if family == "gemma3" else encoder.placeholder_ids[0]
    assert request.token_ids.count(mark) == len(request.engine_prompt["multi_modal_data"]["image"]) == 2
    again = encoder.processor(
        text=[encoder.tokenizer.decode(request.token_ids)],
        images=[request.images],
        return_tensors="pt",
        **request.image_options,
    )
    assert again["input_ids"][0].tolist() == request.expanded_ids
    assert torch.equal(again["pixel_values"], prompt.image_inputs["pixel_values"])
    asked = {"n": 8, "seed": 5, "max_tokens": 7, "temperature": 0.5, "top_k": 0, "top_p": 1, "stop_token_ids": [1, 2]}
    assert request.sampling.items() >= asked.items() and request.sampling["logit_bias"] == {3: -100}


class Fixed:
    def __init__(self, change):
        self.change = change

    def generate(self, requests):
        return [
            Response(**{"prompt_ids": r.expanded_ids, "completions": [[1]], "log_probs": [[0]]} | self.change)
            for r in requests
        ]


@pytest.mark.parametrize(
    ("change", "message"), [({"prompt_ids": [9]}, "differs from the trainer's"), ({"completions": [[3]]}, "suppressed")]
)
def test_another_prompt_or_a_placeholder_stops_the_run(checkpoint, change, message):
    prompt = encoder_for(checkpoint()).encode(data.chat("?", 0))
    assert VLLMSampler(SETTINGS, Fixed({})).sample(None, [prompt], 1)[0].completions == [[1]]
    with pytest.raises(UsageError, match=message):
        VLLMSampler(SETTINGS, Fixed(change)).sample(None, [prompt], 1)


def test_a_server_must_give_each_image_the_trainers_token_count():
    assert image_spans([0, 9, 9, 1, 9, 2], 9, [2, 1]) == [{"offset": 1, "length": 2}, {"offset": 4, "length": 1}]
    with pytest.raises(UsageError, match=r"\[2, 4\] tokens, and the trainer \[2, 1\]"):
        image_spans([0, 9, 9, 1, 9, 2], 9, [2, 4])


@pytest.mark.parametrize("family", SHARED_FAMILIES)
def test_each_weight_goes_once_under_its_plain_name_and_the_base_is_untouched(checkpoint, tmp_path, family):
    targets = DEFAULT_LORA_TARGETS if family in PUBLISHED else ["q_proj", "down_proj"]
    options = {"peft_config": peft.LoraConfig(target_modules=targets, init_lora_weights=False)}
    flags = {"model_init_kwargs": {"dtype": "bfloat16"}}
    trainer = make_trainer(checkpoint(family), tmp_path, trainer_options=options, **flags)
    before = {name: value.clone() for name, value in trainer.model.state_dict().items()}
    for _ in range(20):
        sent = [(name, weight.clone()) for name, weight in policy_weights(trainer.model, torch.bfloat16, "cpu")]
    torch.testing.assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)
    merged = dict(trainer.model.merge_and_unload().named_parameters())
    assert (
        [name for name, _ in sent]
        == list(merged)
        == [name for name, _ in load(checkpoint(family))[0].named_parameters()]
    )
    torch.testing.assert_close(dict(sent), merged, rtol=2**-6, atol=4e-3)  # peft rounds the adapter, and then the sum


def test_a_weight_without_a_place_or_a_place_without_a_weight_is_an_error():
    model = torch.nn.Linear(1, 1)
    model.load_weights = lambda weights: {name for name, _ in weights if name in ("weight", "bias")}
    load_all(model, [(name, None) for name in ("weight", "bias", "lm_head.weight")], is_tied=True)
    with pytest.raises(RuntimeError, match="no place for the weight other"):
        load_all(model, [("other", None)], is_tied=False)
    with pytest.raises(RuntimeError, match="No weight reached vLLM's bias"):
        load_all(model, [("weight", None)], is_tied=False)


class PlainEngine:
    """Samples with transformers, and reports log-probs in either of vLLM's modes."""

    def __init__(self, config, processor, settings, *others):
        self.model, self.processor, self.settings, self.calls = load(config.name_or_path)[0], processor, settings, []
        self.arguments = engine_arguments(settings, config, torch.device("cuda"), has_weights=False)

    def load_weights(self, weights):
        self.calls.append("load")
        for name, weight in weights():
            self.model.get_parameter(name).data.copy_(weight)

    def rest(self):
        self.calls.append("rest")

    def generate(self, requests):
        self.calls.append("generate")
        return [self.respond(request, **request.sampling) for request in requests]

    def respond(self, request, n, max_tokens, temperature, top_k, top_p, logit_bias, **others):
        images = {"images": [request.images]} if request.images else {}
        inputs = self.processor(text=[self.processor.decode(request.token_ids)], **images, return_tensors="pt")
        sampling = {"do_sample": temperature > 0, "max_new_tokens": max_tokens, "suppress_tokens": list(logit_bias)}
        sampling |= {"temperature": temperature, "top_k": top_k, "top_p": top_p} if temperature else {}
        outputs = [
            self.model.generate(
                **inputs, **sampling, return_dict_in_generate=True, output_scores=True, output_logits=True
            )
            for _ in range(n)
        ]
        completions = [output.sequences[0, inputs["input_ids"].size(1) :].tolist() for output in outputs]
        kind = "logits" if self.settings.log_probs_mode == "raw_logprobs" else "scores"
        log_probs = [
            [at[0].log_softmax(-1)[token].item() for token, at in zip(ids, output[kind], strict=True)]
            for ids, output in zip(completions, outputs, strict=True)
        ]
        return Response(inputs["input_ids"][0].tolist(), completions, log_probs)


@pytest.fixture
def plain_engine(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_sampler, "ColocatedVLLM", PlainEngine)
    monkeypatch.setattr(vllm_sampler, "require_vllm", lambda: None)

    def trainer(reward=token_reward, **flags):
        given = SMALL_RUN | {"per_device_train_batch_size": 4, "use_vllm": True, "held_out_overlap": "keep"}
        args = GRPOConfig(str(tmp_path), **given | flags)
        return Qwen2VLGRPOVLLMTrainer(checkpoint(), reward, args, data.dataset(), data.dataset())

    return trainer


@pytest.mark.parametrize("flags", [{}, {"temperature": 0.7}, {"top_k": 5}, {"top_p": 0.5}], ids=str)
def test_matching_weights_give_a_ratio_of_1_and_the_plain_gradient(checkpoint, plain_engine, tmp_path, caplog, flags):
    trainer = plain_engine(max_steps=2, learning_rate=0.01, **flags)
    first, _ = train(trainer)
    for log in metrics(tmp_path):
        assert log["vllm/logprob_gap_max"] < 1e-4 and log["vllm/dropped_ratio"] == 0
        assert log["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-4)
    assert "Likely causes" not in caplog.text and trainer._sampler.engine.calls == [
        "rest",
        *["load", "generate", "rest"] * 2,
    ]
    if "temperature" not in flags:
        model, processor = load(checkpoint())
        plain.backpropagate_advantages(model, processor, data.rows(), rollouts(tmp_path)[:16])
        plain.assert_same_gradients(first, plain.gradients(model))


@pytest.mark.parametrize("flags", [{}, {"dynamic_sampling": True, "per_device_train_batch_size": 2}], ids=str)
def test_skipped_groups_and_split_passes_leave_the_gap_and_the_gradient_right(
    checkpoint, plain_engine, tmp_path, flags
):
    trainer = plain_engine(odd_rows_reward, beta=0.0, max_tokens_per_pass=20, shuffle_dataset=False, **flags)
    (gradients,) = train(trainer)
    (log,) = metrics(tmp_path)
    assert log["vllm/logprob_gap_max"] < 1e-4 and log["sampling/sampling_logp_difference/max"] < 1e-4
    assert trainer._sampler.engine.calls == ["rest", "load", *["generate"] * (2 if flags else 1), "rest"]
    model, processor = load(checkpoint())
    plain.backpropagate_advantages(
        model, processor, data.rows(), [r for r in rollouts(tmp_path) if "left_out" not in r]
    )
    plain.assert_same_gradients(gradients, plain.gradients(model))


def test_an_engine_that_does_not_follow_is_warned_of(plain_engine, tmp_path, caplog):
    trainer = plain_engine()
    trainer._sampler.engine.load_weights = lambda weights: perturb(trainer._sampler.engine.model, 0.3)
    train(trainer)
    assert metrics(tmp_path)[0]["vllm/logprob_gap"] > 0.01 and caplog.text.count("Likely causes") == 1


@pytest.mark.parametrize(
    ("mode", "low", "high", "expected"),
    [
        ("sequence_mask", None, 3, "xxx ... ... xx. ..."),
        ("sequence_mask", 0.5, 3, "xxx xx. ... xx. ..."),
        ("sequence_mask", 0.5, None, "... xx. ... xx. ..."),
        ("token_mask", None, 3, "... ... x.. ... ..."),
        ("token_mask", 0.5, 3, "... ... xx. xx. ..."),
        ("token_mask", None, None, "... ... ... ... ..."),
        ("sequence_truncate", None, 3, "... ... ... xx. ..."),
        ("sequence_truncate", 0.5, 3, "... ... ... ... ..."),
        ("token_truncate", 0.5, 3, "... ... ... ... ..."),
        ("off", 0.5, 3, "... ... ... ... ..."),
    ],
)
def test_each_mode_drops_its_own_tokens(mode, low, high, expected):
    # Too high only together; too low only together; each out of bounds alone; underflow; unknown.
    ratios = torch.tensor([[1.5, 1.5, 1.5], [0.6, 0.6, 9], [4, 0.25, 1], [1e-30, 1e-30, 1], [math.nan, 1, 9]])
    mask = torch.arange(3) < torch.tensor([[3], [2], [3], [2], [2]])
    args = SimpleNamespace(
        vllm_importance_sampling_correction=mode != "off",
        vllm_importance_sampling_mode="token_mask" if mode == "off" else mode,
        vllm_importance_sampling_clip_min=low,
        vllm_importance_sampling_clip_max=high,
    )
    dropped = dropped_tokens(ratios.log(), mask, args)
    assert " ".join("".join(".x"[token] for token in row) for row in dropped.tolist()) == expected


def mislead(trainer):
    """Cuts each group's completions to lengths of its own, and makes the first one's ratio 1.6 at every token."""
    respond, lengths = trainer._sampler.engine.respond, iter([2, 6, 3, 3] * 2)

    def changed(request, **sampling):
        response, length = respond(request, **sampling), next(lengths)
        ids, log_probs = (
            [part[0][:length], *(own[:2] for own in part[1:])] for part in (response.completions, response.log_probs)
        )
        log_probs[0] = [value - math.log(1.6) for value in log_probs[0]]
        return replace(response, completions=ids, log_probs=log_probs)

    trainer._sampler.engine.respond = changed


@pytest.mark.parametrize(
    "flags",
    [
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
        {"vllm_importance_sampling_correction": False},
    ],
    ids=str,
)
def test_the_dropped_share_is_of_all_scored_tokens_and_is_warned_of_once(plain_engine, tmp_path, caplog, flags):
    flags = {"vllm_importance_sampling_mode": "sequence_mask"} | flags
    trainer = plain_engine(
        odd_rows_reward, beta=0.0, max_tokens_per_pass=20, shuffle_dataset=False, max_steps=2, **flags
    )
    mislead(trainer)
    train(trainer)
    drops = flags.get("vllm_importance_sampling_correction", True)
    for log in metrics(tmp_path):
        records = [record for record in rollouts(tmp_path) if record["step"] == log["step"]]
        lengths = [len(record["completion_ids"]) * (record["advantage"] != 0) for record in records]
        dropped = sum(length for length in lengths[::4] if 1.6**length > 3)
        assert dropped and log["vllm/dropped_ratio"] == pytest.approx(drops * dropped / sum(lengths))
        assert {name for name in log if name.startswith("vllm/") and "gap" not in name} == {"vllm/dropped_ratio"}
    assert caplog.text.count("Use --vllm_importance_sampling_mode token_truncate") == drops


def test_validation_syncs_once_and_the_context_fits_the_rows(plain_engine, tmp_path):
    trainer = plain_engine(eval_strategy="steps", per_device_eval_batch_size=2)
    train(trainer)
    assert trainer._sampler.engine.calls[4:] == ["load", "generate", "generate", "rest"]
    arguments = trainer._sampler.engine.arguments
    assert arguments["max_model_len"] == max(record["prompt_tokens"] for record in rollouts(tmp_path)) + 6
    assert (arguments["limit_mm_per_prompt"]["image"], arguments["max_num_seqs"]) == (2, 16)
    assert isinstance(trainer._sampler.engine.settings, EngineSettings) and arguments["generation_config"] == "vllm"


@pytest.fixture
def grpo(checkpoint, no_weights_load, tmp_path, capsys):
    def refusal(*flags):
        given = [f"--model_name_or_path={checkpoint()}", f"--dataset_name={data.write_r1v_file(tmp_path, [[]])}"]
        assert main(["grpo", *given, f"--output_dir={tmp_path / 'run'}", "--use_vllm", "True", *flags]) == 2
        return capsys.readouterr().err

    return refusal


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--temperature 0.7 --top_p 0.9", "cannot combine --top_p with --temperature 0.7"),
        ("--vllm_tensor_parallel_size 2", "use one of [1]"),
        ("--vllm_max_model_length 10", "the longest prompt with its completion needs"),
        ("--vllm_mode remote", "Use colocate or server"),
        ("--vllm_mode server --vllm_enable_sleep_mode", "no effect with --vllm_mode server"),
        ("--vllm_engine_kwargs eager", "takes a JSON object"),
        ("--cache_implementation static", "cannot honour cache_implementation"),
        ("--use_peft --load_in_8bit", "cannot take 8-bit weights"),
    ],
)
def test_a_mistake_is_refused_before_weights_load(grpo, flags, message):
    assert message in grpo(*flags.split())


def test_without_vllm_or_its_server_the_run_says_what_to_do(grpo, monkeypatch):
    with monkeypatch.context() as patch:
        find = importlib.util.find_spec
        patch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "vllm" else find(name, *rest))
        assert 'pip install ".[vllm]"' in grpo()
    monkeypatch.setattr(vllm_sampler, "require_vllm", lambda: None)
    said = grpo("--vllm_mode=server", f"--vllm_server_port={free_port()}", "--vllm_server_timeout=0")
    assert "does not answer" in said and "run_scripts/vllm_server.sh" in said


def test_several_images_are_refused_where_vllm_would_tile_them(checkpoint, grpo, tmp_path):
    rows = data.write_r1v_file(tmp_path / "two", [[(56, 56)] * 2])
    assert "several images" in grpo(f"--model_name_or_path={checkpoint('llava_onevision')}", f"--dataset_name={rows}")


def test_a_quantized_server_is_refused(grpo, monkeypatch):
    served = {"logprobs_mode": "raw_logprobs", "max_model_len": 10**6, "quantization": "fp8"}
    client = SimpleNamespace(get_server_info=lambda: {"model_config": served})
    monkeypatch.setattr("open_r1.sampling.vllm.server.VLLMClient", lambda **options: client)
    monkeypatch.setattr(vllm_sampler, "require_vllm", lambda: None)
    monkeypatch.setattr(vllm_sampler, "wait_for_server", lambda url, seconds: None)
    assert "is quantized (fp8)" in grpo("--vllm_mode=server")
