"""Models outside the family table, and layers that a packed sequence cannot have."""

import re
from dataclasses import replace

import pytest
import transformers as tf

from open_r1.cli import main
from open_r1.modeling.loading import load_config
from open_r1.sharing.config import sharing_config
from open_r1.sharing.layers import stack
from open_r1.utils.errors import UsageError
from tests.support import data, plain
from tests.support.checkpoints import TEXT_FAMILIES, load
from tests.support.training import make_trainer, metrics, rollouts, train


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (tf.Gemma2Config, "cap their attention scores"),
        (lambda: tf.Gemma3Config(text_config={"use_bidirectional_attention": True}), "text attends both ways"),
        (tf.MiniMaxConfig, "linear_attention layers"),
        (tf.Llama4TextConfig, "chunked_attention layers"),
        (tf.FalconH1Config, "layers"),
        (tf.MambaConfig, "layers"),
        (tf.RwkvConfig, "attention cannot be replaced|carry state"),
    ],
)
def test_other_layers_fall_back_and_cannot_be_switched_on(config, reason, caplog):
    assert sharing_config(config()) is None and re.search(reason, caplog.text)
    with pytest.raises(UsageError, match=f"--sharing_verified cannot be honoured: .*({reason})"):
        sharing_config(config(), is_verified=True)


def test_a_listed_family_around_an_unlisted_language_model_falls_back(caplog):
    assert sharing_config(tf.InternVLConfig(text_config={"model_type": "granite"})) is None
    assert "granite is not one of" in caplog.text and "verify-sharing" in caplog.text


@pytest.mark.parametrize("family", [*TEXT_FAMILIES, "internvl", "llava_onevision", "llava", "granite"])
def test_a_step_shares_prompts_and_is_plain_transformers(checkpoint, tmp_path, family):
    has_images = hasattr(load_config(checkpoint(family)), "vision_config")
    sizes = data.MIXED_SIZES if has_images else [[]] * 4
    flags = {"sharing_verified": family in ("llava", "granite"), "per_device_train_batch_size": 4, "peak_tflops": 1}
    (gradients,) = train(make_trainer(checkpoint(family), tmp_path, data.dataset(sizes), **flags))
    model, processor = load(checkpoint(family))
    plain.backpropagate_advantages(model, processor, data.rows(sizes), rollouts(tmp_path))
    plain.assert_same_gradients(gradients, plain.gradients(model))
    assert metrics(tmp_path)[0]["prompt_work_saved"] > 0.75


@pytest.mark.parametrize(
    ("family", "status", "verdict"),
    [
        ("llava", 0, "Pass --sharing_verified"),
        ("granite", 0, "Pass --sharing_verified"),
        ("qwen3_vl", 0, "It is on by default"),
        ("gemma2", 0, "Pass --sharing_verified"),
        ("mistral", 0, "Pass --sharing_verified"),
        ("qwen3_next", 0, "Pass --sharing_verified"),
        ("gemma3", 0, "It is on by default"),
        ("gemma2-capped", 1, "cannot share prompts: the model has layers that cap their attention scores"),
    ],
)
def test_verify_sharing_gives_a_verdict(checkpoint, capsys, family, status, verdict):
    assert main(["verify-sharing", "--model_name_or_path", checkpoint(family)]) == status
    out = capsys.readouterr().out
    assert verdict in out and out.count("ok  ") == (0 if status else 3)


def test_verify_sharing_finds_state_that_runs_along_the_sequence(checkpoint, capsys, monkeypatch):
    kind = tf.models.granite.modeling_granite.GraniteMLP
    monkeypatch.setattr(
        kind, "forward", lambda self, hidden, forward=kind.forward: forward(self, hidden.cumsum(dim=1) / 50)
    )
    assert main(["verify-sharing", "--model_name_or_path", checkpoint("granite")]) == 1
    assert capsys.readouterr().out.count("DIFFERS") == 3


@pytest.mark.parametrize("error", [-1, 1])
def test_verify_sharing_reaches_past_a_window_that_its_other_prompts_fit_in(checkpoint, capsys, monkeypatch, error):
    kind = stack._kind
    monkeypatch.setattr(stack, "_kind", lambda *given: replace(kind(*given), window=kind(*given).window + error))
    assert main(["verify-sharing", "--model_name_or_path", checkpoint("mistral")]) == 1
    assert capsys.readouterr().out.count("DIFFERS") == 3


def test_a_text_model_has_no_tower_to_freeze(checkpoint, tmp_path, no_weights_load):
    with pytest.raises(UsageError, match="--freeze_vision cannot be honoured: llama has no vision tower"):
        make_trainer(checkpoint("llama"), tmp_path, data.dataset([[]] * 2), freeze_vision=True)
