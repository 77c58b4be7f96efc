"""A completion ends where the model's context does, on every path."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers as tf

from open_r1.cli import main
from open_r1.modeling.prompt import Prompt
from open_r1.sampling import shared
from open_r1.sampling.settings import SamplingSettings
from open_r1.sampling.vllm.requests import build_request
from tests.parity.sampling.test_sampling import sample
from tests.support import data, plain
from tests.support.checkpoints import load
from tests.support.decoding import FELL_BACK
from tests.support.training import metrics, rollouts
from tests.support.turns import Pictures, Player


@pytest.mark.parametrize("interval", [1, 8])
@pytest.mark.parametrize(("share", "decoding"), [(True, "eager"), (True, "graph"), (False, "eager")])
def test_each_completion_is_the_start_of_an_unlimited_one(checkpoint, monkeypatch, caplog, share, decoding, interval):
    monkeypatch.setitem(shared.STEPS_BETWEEN_LOOKS, "cpu", interval)
    rows, processor = data.rows(), load(checkpoint())[1]
    lengths = [plain.prompt_inputs(processor, row)["input_ids"].size(1) for row in rows]
    context, settings = max(lengths) + 2, {"min_new_tokens": 12}
    unlimited = sample(checkpoint(), rows, 3, **settings)
    expected = [[ids[: context - length] for ids in own] for own, length in zip(unlimited, lengths, strict=True)]
    assert {2, 12} <= {len(own[0]) for own in expected}
    assert sample(checkpoint(), rows, 3, share, decoding=decoding, context_length=context, **settings) == expected
    assert FELL_BACK not in caplog.text


@pytest.mark.parametrize("room", [3, 40])
def test_turns_end_there_too(checkpoint, room):
    player = Player(checkpoint(), environment=Pictures, tokens=400, max_turns=9, max_turn_length=9)
    player.rows.sort(key=lambda row: -len(row.prompt))
    settings = replace(player.settings, context_length=len(player.rows[0].prompt) + room)
    expected = player.play(share=False, settings=settings)
    assert all(len(one.prompt) + one.length <= settings.context_length for one in expected)
    assert any(one.is_cut_off for one in expected)
    for decoding in ("eager", "graph"):
        assert [one.segments for one in player.play(decoding=decoding, settings=settings)] == [
            one.segments for one in expected
        ]


def test_vllm_is_asked_for_no_more_than_fits():
    settings = SamplingSettings(50, (0,), min_new_tokens=20, context_length=40)
    asked = build_request(Prompt(torch.arange(30)), settings, 2, None).sampling
    assert (asked["max_tokens"], asked["min_tokens"]) == (10, 10)


def test_a_model_with_a_table_of_positions_trains_and_is_scored(checkpoint, tmp_path):
    model, tokenizer = shutil.copytree(checkpoint("llama"), tmp_path / "gpt2"), load(checkpoint("llama"))[1]
    sizes = {"vocab_size": len(tokenizer), "n_positions": 64, "n_embd": 16, "n_layer": 1, "n_head": 2}
    torch.manual_seed(0)
    tf.GPT2LMHeadModel(tf.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)).save_pretrained(model)
    file = data.write_jsonl(tmp_path / "rows.jsonl", [{"problem": "x" * n, "solution": "1"} for n in (1, 9)])
    given = [f"--model_name_or_path={model}", f"--dataset_name={file}", "--question_template={question}"]
    given += ["--max_completion_length=100"]
    training = ["--max_steps=1", "--num_generations=2", "--per_device_train_batch_size=2", "--logging_steps=1"]
    training += ["--reward_funcs=tests.support.training:token_reward", '--generation_kwargs={"min_new_tokens": 100}']
    assert main(["grpo", *given, *training, f"--output_dir={tmp_path / 'run'}"]) == 0
    assert metrics(tmp_path / "run")[0]["completions/clipped_ratio"] == 1
    rooms = {record["row"]: len(record["completion_ids"]) for record in rollouts(tmp_path / "run")}
    assert 64 > rooms[0] > rooms[1]

    assert main(["eval", *given, f"--output_dir={tmp_path / 'eval'}"]) == 0
    predictions = data.read_jsonl(tmp_path / "eval/predictions.jsonl")
    assert {p["row"]: len(p["completion_ids"]) for p in predictions} == rooms
    assert json.loads((tmp_path / "eval/results.json").read_text())["cut_off"] == 2
