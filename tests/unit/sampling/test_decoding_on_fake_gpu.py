"""Sampling as a GPU does it, on the stand-in device: CUDA graphs, 16 bits, and a budget of launches and waits."""

import pytest
import torch
import transformers

from open_r1.evaluation.running import gpu_batch_size
from open_r1.modeling.prompt import Group, Prompt
from open_r1.sampling import weights
from open_r1.sampling.recording import recorder_for
from open_r1.sharing.head import HeadSettings
from open_r1.sharing.layers import paged_kernel
from open_r1.sharing.layers.kv_cache import PagedSteps
from open_r1.sharing.scoring import score
from tests.support.checkpoints import EXPERT_FAMILIES
from tests.support.decoding import FAMILIES, FELL_BACK, Policy, add_adapter, few_pages, small_pages, tokens
from tests.support.fake_gpu import fake_gpu
from tests.support.turns import Pictures, Player

BF16_GAP = 0.07
PRECISIONS = {"bf16": (torch.bfloat16, False), "autocast": (torch.float32, True), "fp32": (torch.float32, False)}


def gap_from_fp32(folder, groups):
    """The mean distance of the sampler's log-probs from those of a whole pass on the CPU."""
    on_cpu = Policy(folder)
    with torch.no_grad():
        expected = score(on_cpu.model, groups, on_cpu.path, HeadSettings()).log_probs
    sampled = [torch.tensor(own) for group in groups for own in group.log_probs]
    return torch.cat([own - row[: len(own)] for own, row in zip(sampled, expected, strict=True)]).abs().mean()


def sample_on_device(policy, sampler, precision, count=2):
    with torch.autocast("cuda", torch.bfloat16, enabled=PRECISIONS[precision][1]):
        return policy.sample(sampler, count)


@pytest.mark.parametrize(
    ("family", "precision"), [*((family, "autocast") for family in FAMILIES), ("qwen2_vl", "bf16"), ("llama", "bf16")]
)
def test_every_family_samples_in_bf16_what_it_scores_in_fp32(checkpoint, family, precision, caplog):
    policy = Policy(checkpoint(family), dtype=PRECISIONS[precision][0])
    policy.prompts = policy.prompts[:2]
    with fake_gpu() as gpu:
        policy.model.to("cuda")
        groups = sample_on_device(policy, policy.sampler("auto", max_new_tokens=6), precision)
    assert gpu.calls["replay"] > 2 and FELL_BACK not in caplog.text
    assert gap_from_fp32(checkpoint(family), groups) < BF16_GAP


def test_a_graph_ends_each_completion_at_the_models_context(checkpoint, caplog):
    policy = Policy(checkpoint())
    limits = {"context_length": max(map(len, policy.prompts)) + 5, "min_new_tokens": 24}
    expected = tokens(policy.sample(policy.sampler("eager", **limits), 2))
    with fake_gpu() as gpu:
        policy.model.to("cuda")
        groups = sample_on_device(policy, policy.sampler("auto", **limits), "fp32")
    assert gpu.calls["replay"] > 8 and FELL_BACK not in caplog.text
    assert tokens(groups) == expected and min(map(len, expected)) == 5


@pytest.mark.parametrize("precision", PRECISIONS)
def test_turns_are_replayed_as_graphs_with_observations_in_between(checkpoint, precision, caplog):
    player = Player(checkpoint("qwen3_vl"), environment=Pictures, tokens=400, max_turns=3, max_turn_length=9)
    with fake_gpu() as gpu, torch.autocast("cuda", torch.bfloat16, enabled=PRECISIONS[precision][1]):
        player.model.to("cuda", PRECISIONS[precision][0])
        episodes = player.play(decoding="auto")
    assert gpu.calls["replay"] > 8 and FELL_BACK not in caplog.text and max(len(one.segments) for one in episodes) == 5
    groups = [Group(one.prompt, [one.transcript], [one.log_probs]) for one in episodes]
    assert gap_from_fp32(checkpoint("qwen3_vl"), groups) < (1e-5 if precision == "fp32" else BF16_GAP)


@pytest.mark.parametrize("family", EXPERT_FAMILIES)
def test_experts_are_recorded_where_grouped_products_wait(checkpoint, family, monkeypatch, caplog):
    """That is before Hopper, and anywhere in fp32."""
    policy = Policy(checkpoint(family), experts_implementation="grouped_mm")
    policy.prompts = policy.prompts[:2]
    expected = tokens(policy.sample(policy.sampler("eager", max_new_tokens=6), 2))
    with fake_gpu() as gpu:
        policy.model.to("cuda")
        assert tokens(sample_on_device(policy, policy.sampler("auto", max_new_tokens=6), "fp32")) == expected
        gpu.capability = (8, 0)
        groups = sample_on_device(policy, policy.sampler("auto", max_new_tokens=6), "autocast")
        assert FELL_BACK not in caplog.text and gpu.calls["replay"] > 4
        monkeypatch.setattr(weights, "with_fixed_shapes", lambda module: module)
        sample_on_device(policy, policy.sampler("auto", max_new_tokens=6), "autocast")
    assert FELL_BACK in caplog.text and gap_from_fp32(checkpoint(family), groups) < BF16_GAP


def test_graphs_share_a_pool_and_end_together():
    with fake_gpu() as gpu:
        matrix = torch.eye(2).to("cuda")
        recorder = recorder_for(matrix.device)
        _, first = recorder.record(lambda: matrix @ matrix)
        _, second = recorder.record(lambda: matrix @ matrix + 1)
        assert first().tolist() == [[1, 0], [0, 1]] and second().tolist() == [[2, 1], [1, 2]]
        recorder.end_all()
        with pytest.raises(RuntimeError, match="without a preceding successful capture"):
            first()
        _, third = recorder.record(lambda: matrix @ matrix + 2)
        assert third().tolist() == [[3, 2], [2, 3]] and list(gpu.pool_users.values()) == [2]


@pytest.mark.parametrize("family", ["qwen2_vl", "gemma3"])
def test_the_kernel_reads_pages_that_are_shared_refilled_and_computed_again(checkpoint, family, monkeypatch, caplog):
    policy = Policy(checkpoint(family))
    text = torch.randint(10, 200, (760,), generator=torch.Generator().manual_seed(0))
    policy.prompts = [Prompt(text[:250]), Prompt(text[250:])]  # each completion crosses into a new page
    sampler = policy.sampler("auto", slots=3, max_new_tokens=30, min_new_tokens=20)
    few_pages(monkeypatch, spare=2)
    with fake_gpu() as gpu:
        policy.model.to("cuda")
        groups = sample_on_device(policy, sampler, "autocast", count=3)
    assert "_varlen_attn" in gpu.captures[-1] and "slower" not in caplog.text
    assert gap_from_fp32(checkpoint(family), groups) < BF16_GAP


def test_a_paged_kernel_that_is_wrong_is_not_used(checkpoint, monkeypatch, caplog):
    def reversed_pages(table, *others, right=paged_kernel.kernel_attention):
        return right(table.flip(1), *others)

    monkeypatch.setattr(paged_kernel, "kernel_attention", reversed_pages)
    monkeypatch.setattr(paged_kernel, "_verdicts", {})
    policy = Policy(checkpoint("llama"))
    with fake_gpu() as gpu:
        policy.model.to("cuda")
        groups = sample_on_device(policy, policy.sampler("auto", max_new_tokens=6), "autocast")
    assert "paged attention differs from the plain form" in caplog.text and "_varlen_attn" not in gpu.captures[-1]
    assert FELL_BACK not in caplog.text and gap_from_fp32(checkpoint("llama"), groups) < BF16_GAP


@pytest.mark.skipif(not hasattr(torch.backends, "python_native"), reason="this torch sends nothing to Triton")
def test_preparing_a_model_keeps_outer_products_from_triton(checkpoint):
    torch.backends.python_native.triton.enabled = True
    with fake_gpu():
        column = torch.ones(1, 2, 1).to("cuda")
        with pytest.raises(RuntimeError, match="C compiler"):
            column.bmm(column.mT)
        Policy(checkpoint("llama"))
        assert column.bmm(column.mT).sum().item() == 4


def test_graphs_give_the_cpus_eager_tokens_through_tiles_of_several_shapes(checkpoint, monkeypatch, caplog):
    small_pages(monkeypatch)
    policy = Policy(checkpoint())
    settings = {"max_new_tokens": 30, "top_p": 0.9, "top_k": 100, "min_p": 0.01, "repetition_penalty": 1.2}
    expected = tokens(policy.sample(policy.sampler("eager", **settings)))
    with fake_gpu() as gpu:
        policy.model.to("cuda")
        for mode in ("auto", "eager"):
            assert tokens(sample_on_device(policy, policy.sampler(mode, **settings), "fp32", count=4)) == expected
    assert len(gpu.captures) > 2 and FELL_BACK not in caplog.text


def test_a_wait_is_found_before_it_can_break_a_capture(checkpoint, monkeypatch, caplog):
    monkeypatch.setattr(PagedSteps, "commit", lambda self: self._indexes.tolist())
    policy = Policy(checkpoint("llama"))
    with fake_gpu() as gpu:
        policy.model.to("cuda")
        sample_on_device(policy, policy.sampler("auto", max_new_tokens=3), "autocast")
        assert gpu.sync_debug_mode == 0 and gpu.stream is gpu.default_stream
    assert "synchronizing CUDA operation" in caplog.text and len(gpu.captures) == 1  # the pool's owner


@pytest.mark.parametrize(("precision", "lora"), [("bf16", False), ("autocast", True)])
def test_launches_and_waits_for_each_token_are_within_their_budget(checkpoint, precision, lora, caplog):
    """At Qwen2-VL-2B's depth. Two lengths are compared, so that what a batch costs once drops out."""
    config = transformers.AutoConfig.from_pretrained(checkpoint())
    config.text_config.num_hidden_layers, config.text_config.layer_types = 28, ["full_attention"] * 28
    policy = Policy(checkpoint(), config=config, dtype=PRECISIONS[precision][0])  # the new layers are random
    policy.prompts = policy.prompts[:1]
    if lora:
        add_adapter(policy.model)
    with fake_gpu() as gpu:
        policy.model.to("cuda")
        counts = []
        for length in (8, 8, 24):
            gpu.reset()
            sample_on_device(policy, policy.sampler("auto", max_new_tokens=length, min_new_tokens=length), precision)
            counts.append(torch.tensor([gpu.calls.total(), gpu.waits, gpu.calls["replay"]]))
    calls, waits, replays = (counts[2] - counts[1]) / 16
    assert FELL_BACK not in caplog.text
    assert replays == 1 and calls <= 2 and waits <= 1 / 8
    assert len(gpu.captures[-1]) <= (630 if lora else 400)


@pytest.mark.parametrize(
    ("rows", "prompt_tokens", "group_size", "expected"),
    [(5000, 250, 1, 524), (50, 250, 1, 50), (5000, 250, 8, 128), (5000, 4000, 1, 32), (5000, 30_000, 1, 8)],
)
def test_evals_batch_fills_a_gpus_slots_and_bounds_the_pixels_that_wait(rows, prompt_tokens, group_size, expected):
    assert gpu_batch_size(rows, prompt_tokens, group_size) == expected
