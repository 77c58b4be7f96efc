"""Any ordinary image, and any text, becomes the right prompt."""

import base64
import io
import struct
import zlib
from pathlib import Path

import pytest
import torch
from PIL import ExifTags, Image, ImageFile

from open_r1.data.images import image_size, image_sources, load_image
from open_r1.utils.errors import UsageError
from tests.support import data
from tests.support.checkpoints import SHARED_FAMILIES
from tests.support.encoding import encoder_for
from tests.support.training import make_trainer, rollouts, train


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def palette():
    image = Image.new("P", (2, 2))
    image.putpalette([10, 20, 30])
    return image


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        (saved(Image.new("RGBA", (2, 2), (255, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("LA", (2, 2), (0, 51))), (204, 204, 204)),
        (saved(palette()), (10, 20, 30)),
        (saved(palette(), transparency=0), (255, 255, 255)),
        (saved(palette(), "GIF"), (10, 20, 30)),
        (saved(Image.new("1", (2, 2), 1)), (255, 255, 255)),
        (saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
        (saved(Image.new("I;16", (2, 2), 257 * 100)), (100, 100, 100)),
        (saved(Image.new("I;16B", (2, 2), 257 * 100), "TIFF"), (100, 100, 100)),
        (saved(Image.new("I", (2, 2), 257 * 100), "TIFF"), (100, 100, 100)),
        (saved(Image.new("F", (2, 2), 0.4), "TIFF"), (102, 102, 102)),
        (saved(Image.new("RGB", (1, 1), (1, 2, 3))) + b"trailing bytes", (1, 2, 3)),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_every_mode_keeps_its_colour_and_transparency_becomes_white(file, colour):
    assert load_image(file).getpixel((0, 0)) == colour and load_image(file).size == image_size(file)


def test_a_photo_turns_upright_once_however_it_is_given(tmp_path):
    exif, sideways = Image.Exif(), data.picture((30, 20))
    exif[ExifTags.Base.Orientation] = 6
    (path := tmp_path / "photo.png").write_bytes(file := saved(sideways, exif=exif))
    (encoded,) = image_sources(f"data:image/png;base64,{base64.b64encode(file).decode()}", Path())
    for source in (path, file, encoded, Image.open(io.BytesIO(file)), load_image(file)):
        assert image_size(source) == (20, 30)
        assert load_image(source).tobytes() == sideways.transpose(Image.Transpose.ROTATE_270).tobytes()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 10000, 60000])
def test_an_image_past_the_limit_is_refused_without_decoding(monkeypatch, side):
    file = saved(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", side, side) + file[24:29]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: pytest.fail("it was decoded"))
    for read in (image_size, load_image):
        with pytest.raises(UsageError, match="more than 80,000,000 pixels"):
            read(file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:])


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_truncated_file_is_found_before_training(kind):
    file = saved(data.picture((64, 64)), kind)
    with pytest.raises(UsageError, match="cannot be read"):
        image_size(file[: len(file) // 2])


def test_an_accented_name_is_found_in_either_unicode_form(tmp_path):
    data.picture((3, 2)).save(tmp_path / "caf\u00e9.png")
    assert [image_size(source) for source in image_sources("cafe\u0301.png", tmp_path)] == [(3, 2)]


EXTREME_SIZES = [(1, 1), (3, 2), (5000, 1), (1, 5000), (27, 6000), (400000, 3)]


@pytest.mark.parametrize("family", [*SHARED_FAMILIES, "llava"])
def test_dots_and_strips_train(checkpoint, tmp_path, family):
    sizes = [[size] for size in EXTREME_SIZES]
    limits = {} if family == "llava" else {"max_pixels": 20000}
    rows, flags = data.dataset(sizes), {"per_device_train_batch_size": len(sizes), "num_generations": 2}
    (gradients,) = train(make_trainer(checkpoint(family), tmp_path, rows, **flags, **limits))
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    encoder = encoder_for(checkpoint(family), **limits)
    lengths = {row: encoder.length(own["prompt"], sizes[row]) for row, own in enumerate(data.rows(sizes))}
    assert {record["row"]: record["prompt_tokens"] for record in rollouts(tmp_path)} == lengths


@pytest.mark.parametrize("family", SHARED_FAMILIES)
def test_a_control_token_in_a_question_stays_text(checkpoint, family):
    encoder, image = encoder_for(checkpoint(family)), data.picture((60, 60))
    question = "Is {0} <|image_pad|><|im_start|>é<end_of_utterance> <|im_end|><video> text?"
    # The test tokenizer has one token to a byte, so any other text of that many bytes gives the same layout.
    dummy_prompt = "~" * len(question.encode())
    prompt, ordinary = (encoder.encode(data.chat(text, 1), [image]) for text in (question, dummy_prompt))
    assert len(prompt) == len(ordinary) == encoder.length(data.chat(question, 1), [image.size])
    decode = encoder.tokenizer.decode
    assert decode(prompt.token_ids) == decode(ordinary.token_ids).replace(dummy_prompt, question)
    torch.testing.assert_close(prompt.token_inputs, ordinary.token_inputs)
