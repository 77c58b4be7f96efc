"""A large batch's pixels in a temporary file."""

import copy
import errno
import gc
import io
import pickle
import tempfile

import numpy as np
import psutil
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps

from open_r1.modeling import spill
from open_r1.modeling.spill import Spill, SpilledTensor, in_memory
from open_r1.modeling.spilled_image import SpilledImage, spilled_image
from tests.support import data, plain
from tests.support.training import completions, make_trainer, token_reward, train
from tests.support.turns import Pictures


def spill_everything(monkeypatch):
    monkeypatch.setattr(spill, "BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(spill, "_LEAST_BYTES", 100)


def as_png(image):
    image.save(file := io.BytesIO(), "PNG")
    return Image.open(file)


def pasted(image):
    (canvas := Image.new("RGB", (99, 99))).paste(image, (3, 4))
    return canvas


@pytest.mark.parametrize(
    "use",
    [
        lambda image: image,
        lambda image: image.resize((20, 30)),
        lambda image: image.crop((1, 2, 30, 40)).convert("L"),
        lambda image: ImageOps.mirror(image.rotate(10)),
        lambda image: [image.getpixel((3, 4)), image.load()[5, 6]],
        lambda image: pickle.loads(pickle.dumps(image)),
        lambda image: (ImageDraw.Draw(image).line((0, 0, 50, 50), "red"), image)[1],
        lambda image: (image.thumbnail((20, 20)), image)[1],
        lambda image: (image.paste((1, 2, 3), (0, 0, 9, 9)), image)[1],
        copy.deepcopy,
        as_png,
        pasted,
    ],
)
def test_a_spilled_image_does_what_the_image_does(monkeypatch, use):
    spill_everything(monkeypatch)
    image = data.picture((84, 56), 1)
    spilled = spilled_image(image, Spill())
    assert isinstance(spilled, SpilledImage) and spilled == image and image == spilled != data.picture((84, 56), 2)
    assert np.array_equal(np.asarray(use(spilled)), np.asarray(use(image)))


def test_only_what_passes_the_budget_spills_and_its_file_goes_with_it(monkeypatch):
    monkeypatch.setattr(spill, "BYTES_IN_MEMORY", 50_000)
    files, tensors, batch = psutil.Process().num_fds(), torch.randn(3, 100, 200).bfloat16().mT, Spill()
    kept = list(map(batch.tensor, tensors))
    assert [isinstance(one, SpilledTensor) for one in kept] == [False, True, True]
    assert all(map(torch.equal, map(in_memory, kept), tensors)) and psutil.Process().num_fds() == files + 1
    del batch, kept
    assert psutil.Process().num_fds() == files


def test_a_full_disk_is_one_warning_and_loses_nothing(monkeypatch, caplog):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    spill_everything(monkeypatch)
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    spill._warn_once.cache_clear()
    tensor = torch.ones(1000)
    assert Spill().tensor(tensor) is Spill().tensor(tensor) is tensor
    assert caplog.text.count("No space left on device") == 1 and "TMPDIR" in caplog.text


def mirrored(images, count, **context):
    return [None, [image.copy() for image in images], *[list(map(ImageOps.mirror, images))] * (count - 2)]


def brightness_reward(images, completion_ids, **columns):
    brightness = [sum(float(np.mean(image)) for image in own) for own in images]
    return [a * b for a, b in zip(brightness, token_reward(completion_ids), strict=True)]


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"freeze_vision": True, "vision_cache_gb": 0.0},
        {"trainer_options": {"images_func": mirrored}},
        {
            "trainer_options": {"environment": Pictures},
            "max_turns": 2,
            "max_turn_length": 4,
            "max_completion_length": 200,
        },
    ],
    ids=["plain", "frozen tower", "other images", "turns"],
)
def test_a_step_is_the_same_from_the_file(checkpoint, tmp_path, monkeypatch, flags):
    def step(name):
        (gradients,) = train(make_trainer(checkpoint(), tmp_path / name, rewards=brightness_reward, **flags))
        return gradients, completions(tmp_path / name)

    expected, reads = step("in memory"), []
    spill_everything(monkeypatch)
    monkeypatch.setattr(Spill, "_read", lambda *given, right=Spill._read: reads.append(None) or right(*given))
    actual = step("spilled")
    assert actual[1] == expected[1] and reads
    plain.assert_same_gradients(actual[0], expected[0])


def test_a_batch_holds_no_pixels_beyond_the_budget(checkpoint, tmp_path, monkeypatch):
    def count(completion_ids, **columns):
        found = gc.get_objects()
        held.append(
            sum(type(one) is torch.Tensor and one.dim() == 2 and one.size(1) == 3 * 2 * 14 * 14 for one in found)
        )
        return token_reward(completion_ids)

    held, rows = [], data.dataset([[(84, 56)]] * 12)
    for name in ("in memory", "spilled"):
        train(
            make_trainer(checkpoint(), tmp_path / name, rows, count, gradient_accumulation_steps=6, reuse_prefill=False)
        )
        spill_everything(monkeypatch)
    assert held[0] - held[-1] >= 12
