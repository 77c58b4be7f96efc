import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from open_r1.utils.errors import UsageError
from tests.support import data, plain
from tests.support.checkpoints import SHARED_FAMILIES
from tests.support.encoding import encoder_for

image_size = st.tuples(st.integers(3, 500), st.integers(3, 500))


@pytest.mark.parametrize("family", [*SHARED_FAMILIES, "llava"])
@given(sizes=st.lists(image_size, max_size=2), limited=st.booleans())
@settings(max_examples=25)
def test_the_quick_length_is_the_real_length(checkpoint, family, sizes, limited):
    encoder = encoder_for(checkpoint(family), max_pixels=6000 if limited and family != "llava" else None)
    chat = data.chat("How many?", len(sizes))
    assert encoder.length(chat, sizes) == len(encoder.encode(chat, [Image.new("RGB", size) for size in sizes]))


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl", "idefics3", "internvl", "llava_onevision"])
@given(size=image_size, max_pixels=st.sampled_from([1024, 3136, 5200, 12544, 50000]))
@settings(max_examples=60)
def test_no_image_exceeds_max_pixels(checkpoint, family, size, max_pixels):
    max_pixels = max(max_pixels, 2048) if family == "llava_onevision" else max_pixels  # it has two tiles or more
    prompt = encoder_for(checkpoint(family), max_pixels=max_pixels).encode(data.chat("?", 1), [Image.new("RGB", size)])
    assert 0 < prompt.image_inputs["pixel_values"].numel() / (6 if "qwen" in family else 3) <= max_pixels


def test_limits_replace_those_of_a_checkpoint_in_the_hubs_older_layout(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "older")
    (folder / "processor_config.json").unlink()
    older = {"min_pixels": 3136, "max_pixels": 12845056, "image_processor_type": "Qwen2VLImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(older | {"processor_class": "Qwen2VLProcessor"}))
    limited = encoder_for(str(folder), max_pixels=6000)
    saved = shutil.copytree(checkpoint(), tmp_path / "saved")
    limited.processor.save_pretrained(saved)
    for encoder in (limited, encoder_for(str(saved))):
        prompt = encoder.encode(data.chat("?", 1), [data.picture((400, 300))])
        assert prompt.image_inputs["image_grid_thw"].tolist() == [[1, 4, 6]]


@pytest.mark.parametrize("family", ["internvl", "llava_onevision"])
def test_a_limit_on_tiles_is_saved_with_the_processor(checkpoint, family, tmp_path):
    saved = shutil.copytree(checkpoint(family), tmp_path / "saved")
    encoder_for(checkpoint(family), max_pixels=3100).processor.save_pretrained(saved)
    prompts = [
        encoder_for(str(folder)).encode(data.chat("?", 1), [data.picture((200, 130))])
        for folder in (saved, checkpoint(family))
    ]
    assert prompts[0].image_inputs["pixel_values"].numel() <= 3 * 3100 < prompts[1].image_inputs["pixel_values"].numel()


def test_min_pixels_enlarges_a_small_image(checkpoint):
    prompt = encoder_for(checkpoint(), min_pixels=40000).encode(data.chat("?", 1), [data.picture((30, 30))])
    assert prompt.image_inputs["image_grid_thw"].prod() * 14 * 14 >= 40000


@pytest.mark.parametrize("family", SHARED_FAMILIES)
def test_a_prompt_is_what_the_processor_makes(checkpoint, family):
    encoder, row = encoder_for(checkpoint(family)), data.rows()[2]
    prompt, expected = encoder.encode(row["prompt"], row["images"]), plain.prompt_inputs(encoder.processor, row)
    del expected["attention_mask"]
    per_token = {"input_ids": prompt.token_ids, **prompt.token_inputs}
    torch.testing.assert_close(
        {name: values[None] for name, values in per_token.items()} | prompt.image_inputs, expected
    )
    if "qwen" in family:
        assert torch.equal(
            prompt.token_inputs["mm_token_type_ids"] == 1, prompt.token_ids == encoder.placeholder_ids[0]
        )


def test_vllms_inputs_copy_no_image_and_are_tokenized_only_when_read(checkpoint):
    encoder, image = encoder_for(checkpoint()), data.picture((56, 56))
    prompt = encoder.encode(data.chat("?", 1), [image])
    assert prompt.unprocessed.images[0] is image and "token_ids" not in vars(prompt.unprocessed)
    unexpanded = prompt.unprocessed.token_ids
    assert unexpanded.count(encoder.placeholder_ids[0]) == 1 and len(unexpanded) == len(prompt) - 3


@pytest.mark.parametrize(
    ("family", "limits", "message"),
    [
        ("qwen2_vl", (None, 100), "--max_pixels 100 .* at least 784"),
        ("qwen2_vl", (9000, 8000), "--min_pixels 9000 is more than --max_pixels 8000"),
        ("idefics3", (2000, None), "--min_pixels 2000 .* at most 1024"),
        ("internvl", (None, 1000), "--max_pixels 1000 .* at least 1024"),
        ("llava_onevision", (None, 2000), "--max_pixels 2000 .* at least 2048"),
        ("llava", (None, 5000), "--max_pixels .* model type llava"),
    ],
)
def test_a_limit_that_cannot_hold_is_refused(checkpoint, family, limits, message):
    with pytest.raises(UsageError, match=message):
        encoder_for(checkpoint(family), *limits)
