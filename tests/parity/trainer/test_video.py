"""Video rows, beside text and images, in every trainer and in evaluation."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from open_r1.cli import main
from open_r1.data.options import DataOptions
from open_r1.data.splits import Split
from open_r1.data.videos import ClipShape, VideoSettings
from open_r1.modeling.families import FAMILIES
from open_r1.modeling.rows import load_row
from open_r1.rewards.model import RewardModel
from open_r1.runs.saved_model import find_checkpoint
from open_r1.sampling.sampler import Sampler
from open_r1.sampling.settings import SamplingSettings
from open_r1.sampling.vllm.requests import build_request
from open_r1.sharing.config import sharing_config
from open_r1.sharing.scoring import prepare_model
from tests.support import data, plain
from tests.support.checkpoints import VIDEO_FAMILIES, load, load_with_random_head
from tests.support.encoding import encoder_for
from tests.support.launching import small_run
from tests.support.training import make_trainer, metrics, record_calls, rollouts, train, vision_tower
from tests.support.videos import write_mixed_rows

FLAGS = ["--max_frames=6", "--question_template={question}"]


def mixed_rows(folder, family="qwen2_vl", **options):
    file, rows = write_mixed_rows(folder / "data", 32 if family.startswith("qwen3") else 28, **options)
    return DataOptions(file, question_template="{question}").examples(Split(), needs_solution=False), file, rows


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        *((family, {}) for family in [*VIDEO_FAMILIES, "qwen3_vl_moe", "qwen3_5_moe"]),
        ("qwen2_5_vl", {"share_prompt": False}),
        ("qwen3_vl", {"share_prompt": False}),
        ("qwen2_5_vl", {"gradient_checkpointing": True, "reuse_prefill": False}),
        ("qwen3_vl", {"freeze_vision": True, "max_tokens_per_pass": 10}),
    ],
    ids=str,
)
def test_a_step_on_text_images_and_clips_is_plain_transformers(checkpoint, tmp_path, family, flags):
    examples, _, rows = mixed_rows(tmp_path, family)
    flags = {"max_frames": 6, "per_device_train_batch_size": 4, "router_aux_loss_coef": 0.0, **flags}
    (gradients,) = train(make_trainer(checkpoint(family), tmp_path / "run", examples, **flags))
    model, processor = load(checkpoint(family))
    vision_tower(model).requires_grad_("freeze_vision" not in flags)
    plain.backpropagate_advantages(model, processor, rows, rollouts(tmp_path / "run"))
    plain.assert_same_gradients(gradients, plain.gradients(model))


def test_a_clip_is_decoded_and_encoded_once_for_its_group(checkpoint, tmp_path, monkeypatch):
    loads, original = [], VideoSettings.load
    monkeypatch.setattr(VideoSettings, "load", lambda *given: loads.append(given[1]) or original(*given))
    flags = {"max_frames": 6, "per_device_train_batch_size": 4, "beta": 0.0}
    trainer = make_trainer(checkpoint(), tmp_path / "run", mixed_rows(tmp_path)[0], **flags)
    patches = record_calls(vision_tower(trainer.model), lambda args, _: len(args[0]))
    train(trainer)
    assert len(loads) == 3 and sum(patches) == 3 * 24 + 2 * 24 + 16 + 2 * 32
    described = {record["row"]: record for record in data.read_jsonl(tmp_path / "run" / "prompts" / "train.jsonl")}
    assert described[1]["videos"] == [{"path": str(tmp_path / "data" / "long.mp4")}]


def test_frame_times_reach_the_positions_or_the_prompt(checkpoint, tmp_path):
    """The clip's three pairs of frames start at 0, 4 and 8 seconds."""
    for family in ("qwen2_5_vl", "qwen3_vl"):
        encoder = find_checkpoint(checkpoint(family)).encoder(video=VideoSettings(max_frames=6))
        prompt, model = load_row(mixed_rows(tmp_path, family)[0][1], encoder, []).prompt, load(checkpoint(family))[0]
        if family == "qwen3_vl":
            assert all(f"<{middle}.0 seconds>" in encoder.shown(prompt) for middle in (1, 5, 9))
        else:
            prepare_model(model, None)
            positions = FAMILIES[family].positions(model, prompt)[0, 0]
            places = (prompt.token_ids == model.config.video_token_id).nonzero()[:, 0]
            times = positions[places]
            assert positions[places[-1] + 1] == times[-1] + 1  # the question follows the clip's end
            assert ((times.unique() - times[0]) / model.config.vision_config.tokens_per_second).tolist() == [0, 4, 8]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
@given(size=st.tuples(st.integers(2, 700), st.integers(2, 700)), pairs=st.integers(1, 4), apart=st.floats(0.1, 60))
@settings(max_examples=15)
def test_the_quick_length_is_the_real_length_and_frames_obey_max_pixels(checkpoint, family, size, pairs, apart):
    encoder, shape = encoder_for(checkpoint(family), max_pixels=9000), ClipShape(size, 2 * pairs, apart)
    chat = [{"role": "user", "content": [{"type": "video"}, {"type": "image"}, {"type": "text", "text": "?"}]}]
    prompt = encoder.encode(chat, [data.picture(size)], [shape.blank(encoder.frame_size(size))])
    assert encoder.length(chat, [size], [shape]) == len(prompt)
    assert 0 < prompt.image_inputs["pixel_values_videos"].numel() / 3 / shape.frames <= 9000


def test_generate_continues_from_where_a_long_clip_ends(checkpoint, tmp_path):
    encoder = find_checkpoint(checkpoint("qwen2_5_vl")).encoder(video=VideoSettings(max_frames=6))
    prompts, model = [load_row(mixed_rows(tmp_path)[0][1], encoder, []).prompt], load(checkpoint("qwen2_5_vl"))[0]
    prepare_model(model, path := sharing_config(model.config))
    greedy = SamplingSettings(12, (256,), encoder.placeholder_ids, do_sample=False)
    (shared,), (unshared,) = (Sampler(greedy, own).sample(model, prompts, 1) for own in (path, None))
    assert shared.completions == unshared.completions


def test_vllm_is_given_the_same_frames_and_times(checkpoint, tmp_path):
    examples, _, rows = mixed_rows(tmp_path)
    encoder = find_checkpoint(checkpoint()).encoder(video=VideoSettings(max_frames=6))
    request = build_request(load_row(examples[1], encoder, []).prompt, SamplingSettings(1, (1,)), 8, 0)
    ((frames, metadata),) = request.engine_prompt["multi_modal_data"]["video"]
    assert np.array_equal(frames, np.stack(rows[1]["videos"][0][0])) and metadata["fps"] == 0.5
    assert request.token_ids.count(encoder.placeholder_ids[1]) == 1


@pytest.mark.parametrize("share", ["true", "false"])
def test_eval_asks_as_the_checkpoint_was_trained(checkpoint, tmp_path, share):
    _, file, rows = mixed_rows(tmp_path)
    given = [
        f"--dataset_name={file}",
        f"--output_dir={tmp_path}/run",
        f"--model_name_or_path={checkpoint('qwen2_5_vl')}",
    ]
    assert main(["grpo", *given, *small_run("grpo"), *FLAGS, "--max_steps=1"]) == 0
    given = [given[0], f"--output_dir={tmp_path}", f"--model_name_or_path={tmp_path}/run", f"--share_prompt={share}"]
    assert main(["eval", *given]) == 0
    model, processor = load(tmp_path / "run")
    suppressed = [model.config.image_token_id, model.config.video_token_id]
    expected = [plain.greedy(model, processor, row, 6, suppress_tokens=suppressed) for row in rows]
    assert [own["completion_ids"] for own in data.read_jsonl(tmp_path / "predictions.jsonl")] == expected
    assert json.loads((tmp_path / "results.json").read_text())["max_frames"] == 6


@pytest.mark.parametrize("command", ["sft", "dpo", "reward-model", "ppo"])
def test_the_other_trainers_take_the_unshared_step(checkpoint, tmp_path, command):
    file = mixed_rows(tmp_path, columns=lambda row: {"chosen": "yes", "rejected": f"no {row}"})[1]
    given = [f"--dataset_name={file}", f"--model_name_or_path={checkpoint('qwen2_5_vl')}", *small_run(command), *FLAGS]
    given += ["--max_steps=2", "--per_device_train_batch_size=4", "--learning_rate=1e-4", "--save_strategy=no"]
    for share in ("true", "false"):
        assert main([command, *given, f"--output_dir={tmp_path / share}", f"--share_prompt={share}"]) == 0
    shared, unshared = ([log["grad_norm"] for log in metrics(tmp_path / share)] for share in ("true", "false"))
    assert shared == pytest.approx(unshared, rel=1e-3) and all(shared)


def test_a_reward_model_sees_the_clips(checkpoint, reward_model, tmp_path):
    examples, _, rows = mixed_rows(tmp_path)
    encoder = find_checkpoint(checkpoint()).encoder(video=VideoSettings(max_frames=6))
    (reward,) = RewardModel(reward_model())([load_row(examples[3], encoder, []).reward_prompt], ["yes"])
    reply = encoder.encode_reply(rows[3]["prompt"], "yes")
    with torch.no_grad():
        assert reward == pytest.approx(
            plain.values(*load_with_random_head(checkpoint()), rows[3], reply)[-1].item(), abs=1e-4
        )


def test_sft_data_keeps_the_clips_and_their_flags(checkpoint, tmp_path, capsys):
    examples, file, _ = mixed_rows(tmp_path)
    given = [f"--dataset_name={file}", f"--model_name_or_path={checkpoint()}", f"--output_dir={tmp_path}/run"]
    given += [*small_run("grpo"), *FLAGS, "--max_steps=1", "--per_device_train_batch_size=4", "--num_generations=8"]
    assert main(["grpo", *given]) == 0
    keep_all = ["--rewards=token_reward", "--min_reward=0"]
    assert main(["sft-data", f"{tmp_path}/run", f"--output_dir={tmp_path}/sft", *keep_all]) == 0
    assert "--max_frames 6" in capsys.readouterr().out
    written = DataOptions(f"{tmp_path}/sft", question_template="{question}").examples(Split(), needs_solution=False)
    assert {(str(own.prompt), own.videos) for own in written} == {(str(own.prompt), own.videos) for own in examples}


@pytest.mark.parametrize(
    ("family", "flag", "message"),
    [
        ("idefics3", "--max_frames=6", "it has a video, which works with qwen2_vl"),
        ("qwen2_vl", "--max_frames=1", "--max_frames must be at least 2"),
        ("qwen2_vl", "--video_fps=0", "--video_fps is 0.0, and must be above 0"),
        ("qwen2_vl", "--max_frame_pixels=100", "--max_frame_pixels 100 is less than one image token"),
    ],
)
def test_what_cannot_work_is_refused(checkpoint, tmp_path, capsys, no_weights_load, family, flag, message):
    given = [f"--dataset_name={mixed_rows(tmp_path)[1]}", f"--model_name_or_path={checkpoint(family)}"]
    assert main(["grpo", *given, f"--output_dir={tmp_path}/run", flag]) == 2
    assert message in capsys.readouterr().err
