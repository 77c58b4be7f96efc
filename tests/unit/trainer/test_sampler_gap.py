"""`sampler/logprob_gap`: the built-in sampler's log-probs beside the trainer's."""

import json

import pytest
from peft import LoraConfig

from open_r1.sampling import decoding
from open_r1.trainer import GRPOConfig
from tests.support.decoding import without_the_check
from tests.support.training import make_trainer, metrics, odd_rows_reward, perturb, train
from tests.support.turns import Pictures

WARNED = "the sampler's log-probs are"
TURNS = {"max_turns": 2, "max_turn_length": 4, "max_completion_length": 300}
FILTERS = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3}


@pytest.mark.parametrize(
    "flags",
    [
        {"decoding": "graph", **FILTERS},
        {"share_prompt": False, **FILTERS},
        {"generation_kwargs": {"no_repeat_ngram_size": 2}, "temperature": 0.7},
        {"num_iterations": 2},
        {"beta": 0.0, "rewards": odd_rows_reward, "per_device_train_batch_size": 4},
        {"trainer_options": {"environment": Pictures}, "decoding": "graph", **TURNS},
        {"trainer_options": {"environment": Pictures}, "share_prompt": False, **TURNS},
    ],
    ids=["recorded", "unshared", "generate's options", "reused", "skipped groups", "turns", "rounds"],
)
def test_it_is_rounding_on_every_path_as_the_weights_move(checkpoint, tmp_path, flags, caplog):
    train(make_trainer(checkpoint(), tmp_path, max_steps=2, learning_rate=0.01, **flags))
    logs = metrics(tmp_path)
    assert len(logs) == 2 and WARNED not in caplog.text
    assert all(0 <= log["sampler/logprob_gap"] <= log["sampler/logprob_gap_max"] < 1e-4 for log in logs)
    assert not any(name.startswith(("vllm/", "sampling/")) for name in logs[0])


def test_a_sampler_on_other_weights_is_warned_of_at_each_step_and_changes_no_loss(
    checkpoint, tmp_path, monkeypatch, caplog
):
    def stale(model, *arguments, right=decoding.DecodingCopy):
        return right(other, *arguments)

    without_the_check(monkeypatch)
    trainer = make_trainer(checkpoint(), tmp_path, decoding="graph", max_steps=2, gradient_accumulation_steps=2, beta=0)
    perturb(other := make_trainer(checkpoint(), tmp_path / "other").model.eval(), 0.3)
    monkeypatch.setattr(decoding, "DecodingCopy", stale)
    train(trainer)
    assert all(log["sampler/logprob_gap"] > 0.01 and abs(log["loss"]) < 1e-6 for log in metrics(tmp_path))
    assert caplog.text.count(WARNED) == 2 and "--decoding eager" in caplog.text


def test_dropout_is_named_as_a_cause(checkpoint, tmp_path, caplog):
    adapter = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_dropout=0.5)
    train(make_trainer(checkpoint(), tmp_path, trainer_options={"peft_config": adapter}))
    assert "Likely causes: dropout in the trainer" in caplog.text


def test_a_step_that_scores_no_token_logs_none(checkpoint, tmp_path):
    train(
        make_trainer(checkpoint(), tmp_path, rewards=lambda completions, **columns: [1.0] * len(completions), beta=0.0)
    )
    assert not any(name.startswith("sampler/logprob") for name in metrics(tmp_path)[0])


def test_rollouts_that_a_checkpoint_holds_keep_it(job):
    assert job("--num_iterations=4") == 0
    straight = [log["sampler/logprob_gap_max"] for log in metrics(job.folder)]
    assert job.resume("--num_iterations=4", step=2) == 0
    assert [log["sampler/logprob_gap_max"] for log in metrics(job.folder)] == straight


@pytest.mark.parametrize(("command", "dropout"), [("grpo", 0), ("ppo", 0), ("sft", 0.05)])
def test_an_adapter_has_no_dropout_where_the_trainer_samples(job, command, dropout):
    job.command = command
    assert job("--use_peft", "--max_steps=1") == 0
    assert job.read("adapter_config.json")["lora_dropout"] == dropout


def test_a_stored_config_with_the_other_default_still_starts(job, tmp_path, capsys):
    for dropout, status in ((0.05, 0), (0.1, 2)):
        (tmp_path / "config.json").write_text(json.dumps({"lora_dropout": dropout}))
        assert job(f"--config={tmp_path}/config.json", "--max_steps=1", "--overwrite_output_dir") == status
    assert "--lora_dropout has no effect without --use_peft" in capsys.readouterr().err


def test_vllms_correction_keeps_every_token_by_default(tmp_path):
    assert GRPOConfig(output_dir=str(tmp_path)).vllm_importance_sampling_mode == "token_truncate"
