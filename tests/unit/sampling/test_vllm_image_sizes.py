"""How the trainer's pixel limits reach vLLM, and where a server's images are placed. No vLLM is needed."""

import dataclasses
import sys
from unittest import mock

import pytest
import torch

from open_r1.cli import main
from open_r1.modeling.loading import load_config
from open_r1.sampling.settings import SamplingSettings
from open_r1.sampling.vllm.colocated import ColocatedVLLM, EngineSettings
from open_r1.sampling.vllm.requests import build_request
from open_r1.sampling.vllm.server import ServedVLLM
from open_r1.utils.errors import UsageError
from open_r1.utils.processes import ONE_PROCESS
from tests.support import data
from tests.support.encoding import encoder_for

URL = "http://127.0.0.1:1"  # never reached: the client is replaced


@pytest.fixture
def start_engine(tmp_path, monkeypatch):
    """Starts a colocated engine on a stand-in for vLLM, and returns the arguments that `vllm.LLM` got."""
    vllm = mock.Mock(EngineArgs=dataclasses.make_dataclass("EngineArgs", []))
    vllm.envs.VLLM_CACHE_ROOT = tmp_path
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    monkeypatch.setitem(sys.modules, "vllm.envs", vllm.envs)
    monkeypatch.setattr("open_r1.sampling.vllm.colocated._describe_launch", lambda processes: None)
    (weights := tmp_path / "model.safetensors").touch()

    def start(folder, limits, **options):
        settings = EngineSettings(torch.float32, context_length=256, most_images=1, sequences=2, options=options)
        processor = encoder_for(folder, **limits).processor
        ColocatedVLLM(load_config(folder), processor, settings, torch.device("cpu"), ONE_PROCESS, [weights]).close()
        return vllm.LLM.call_args.kwargs

    return start


@pytest.fixture
def client(monkeypatch):
    client = mock.MagicMock()
    monkeypatch.setattr("open_r1.sampling.vllm.server.VLLMClient", lambda **options: client)
    return client


@pytest.mark.parametrize(
    ("name", "limits", "expected"),
    [
        ("gemma4", {"min_pixels": 4000}, {"max_soft_tokens": 140}),  # its config says 70
        ("qwen2_vl", {"max_pixels": 9000}, {"size": {"shortest_edge": 56 * 56, "longest_edge": 9000}}),
        ("qwen3", {}, None),
    ],
)
def test_a_colocated_engine_is_given_the_trainers_limits(checkpoint, start_engine, name, limits, expected):
    assert start_engine(checkpoint(name), limits).get("mm_processor_kwargs") == expected


def test_a_users_processor_options_are_added_to_the_limits(checkpoint, start_engine):
    arguments = start_engine(checkpoint("gemma4"), {"min_pixels": 4000}, mm_processor_kwargs={"do_rescale": True})
    assert arguments["mm_processor_kwargs"] == {"max_soft_tokens": 140, "do_rescale": True}


def test_a_servers_spans_lose_their_marks_and_must_hold_the_trainers_token_counts(checkpoint, client):
    config, encoder = load_config(checkpoint("gemma4")), encoder_for(checkpoint("gemma4"), min_pixels=4000)
    prompt = encoder.encode(data.chat("?", 2), [data.picture((84, 56)), data.picture((56, 112))])
    request = build_request(prompt, SamplingSettings(4, (1,), ()), count=1, seed=0)
    server = ServedVLLM(URL, 0, ONE_PROCESS, config, encoder.image_limits())

    def render_with(counts):
        token_ids, spans = [config.text_config.pad_token_id] * 5, []
        for count in counts:
            spans.append({"offset": len(token_ids), "length": count + 2})
            token_ids += [config.boi_token_id, *[config.image_token_id] * count, config.eoi_token_id]
        features = {"mm_hashes": {"image": ["a", "b"]}, "mm_placeholders": {"image": spans}}
        client.session.post().json.return_value = {"token_ids": token_ids, "features": features}

    render_with([126, 128])
    server.generate([request])
    assert client.session.post.call_args.kwargs["json"]["mm_processor_kwargs"] == {"max_soft_tokens": 140}
    start = request.expanded_ids.index(config.image_token_id)
    spans = [{"offset": start, "length": 126}, {"offset": start + 128, "length": 128}]
    _, (features,) = client.generate.call_args.args
    assert features == {"mm_hashes": {"image": ["a", "b"]}, "mm_placeholders": {"image": spans}}

    render_with([124, 126])  # with their marks, as long as the trainer's are without
    with pytest.raises(UsageError, match=r"\[124, 126\] tokens, and the trainer \[126, 128\]"):
        server.generate([request])


@pytest.mark.parametrize(("family", "cause"), [("gemma4_unified", "(Gemma 4 12B)"), ("qwen3_5", "in fp32")])
def test_what_vllm_would_compute_otherwise_is_refused_before_any_weights_load(
    checkpoint, job, family, cause, request, monkeypatch, capsys
):
    job.model = checkpoint(family)
    request.getfixturevalue("no_weights_load")
    monkeypatch.setattr("open_r1.evaluation.flags.require_vllm", lambda: None)
    evaluation = [
        "eval",
        f"--model_name_or_path={job.model}",
        f"--dataset_name={job.rows}",
        f"--output_dir={job.folder}",
    ]
    for command in (job.arguments(), job.arguments("--vllm_mode=server"), evaluation):
        assert main([*command, "--use_vllm"]) == 2 and cause in capsys.readouterr().err
