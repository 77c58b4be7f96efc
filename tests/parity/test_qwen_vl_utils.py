"""Our sizes and frame counts beside those of qwen-vl-utils, which Qwen's published scores were made with."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from open_r1.data.videos import VideoSettings
from open_r1.runs.saved_model import find_checkpoint
from tests.support import data, videos

theirs = pytest.importorskip("qwen_vl_utils.vision_process")

SIDES = st.integers(30, 3000)
AS_THEIRS = VideoSettings(min_frames=4, max_frames=768, min_frame_pixels=128 * 28 * 28)


@pytest.fixture(scope="module")
def encoder(checkpoint):
    """With the limits in Qwen2-VL's own processor."""
    return find_checkpoint(checkpoint()).encoder(4 * 28 * 28, 16384 * 28 * 28, AS_THEIRS)


@given(SIDES, SIDES)
def test_an_image_gets_their_size(encoder, width, height):
    assert encoder.seen_size((width, height)) == theirs.fetch_image({"image": Image.new("RGB", (width, height))}).size


def test_an_image_gets_their_pixels_but_for_rounding(encoder):
    image = data.picture((300, 200))
    ours, resized = (encoder.encode(data.chat("?", 1), [one]) for one in (image, theirs.fetch_image({"image": image})))
    one_level = 1 / 255 / min(encoder.processor.image_processor.image_std)
    assert (ours.image_inputs["pixel_values"] - resized.image_inputs["pixel_values"]).abs().mean() < one_level / 2


@given(st.integers(60, 2000), st.integers(60, 2000))
def test_a_frame_gets_their_size_under_their_minimum(encoder, width, height):
    bounds = (tokens * 28 * 28 for tokens in (theirs.VIDEO_MIN_TOKEN_NUM, theirs.VIDEO_MAX_TOKEN_NUM))
    assert encoder.frame_size((width, height))[::-1] == theirs.smart_resize(height, width, 28, *bounds)


@pytest.mark.parametrize(("frames", "more"), [(5, 0), (10, 0), (20, 0), (30, 0), (55, 2), (100, 0)])
def test_a_clip_gets_their_frames_but_for_the_last_part_of_a_second(tmp_path, frames, more):
    clip = videos.write_clip(tmp_path / "clip.mp4", videos.numbered(frames), fps=10)
    count, shown = theirs.smart_nframes({}, frames, video_fps=10), videos.numbers(AS_THEIRS.load(clip))
    assert len(shown) == count + more
    # They spread the frames from the first to the last. We take each at its time, which the model is told.
    assert np.abs(np.linspace(0, frames - 1, count) - shown[:count]).max() <= 10
    assert len(VideoSettings().load(clip).frames) == (2 if frames <= 10 else count + more)
