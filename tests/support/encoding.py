"""A checkpoint's prompt encoder."""

import functools

from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.loading import load_config, load_processor


@functools.cache
def encoder_for(folder, min_pixels=None, max_pixels=None):
    config = load_config(folder)
    return PromptEncoder(load_processor(folder, config), config, min_pixels, max_pixels)
