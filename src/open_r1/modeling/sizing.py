"""`--max_pixels` and `--min_pixels`, for each way that processors size images.

Limits are written into the processor, so that they are saved with every checkpoint.
"""

import math
from collections.abc import Hashable
from typing import Any

from PIL import Image
from qwen_vl_utils import smart_resize as fit_within
from transformers import PreTrainedConfig
from transformers.image_utils import SizeDict
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize as processor_size

from open_r1.errors import UsageError

_LONGEST_ASPECT = 200  # Qwen's processor refuses more, and others would run out of memory
_THICKEST_STRIP = 64  # a thinner one is stretched up to this; past it, the long side shrinks instead


def within_aspect(width: int, height: int) -> tuple[int, int]:
    """The size that a strip is stretched to. Any other image keeps its own."""
    short, long = sorted((width, height))
    short = max(short, min(math.ceil(long / _LONGEST_ASPECT), _THICKEST_STRIP))
    long = min(long, short * _LONGEST_ASPECT)
    return (long, short) if width > height else (short, long)


class Sizing:
    """A processor that we know nothing about, or a plain tokenizer."""

    def __init__(self, processor: Any, config: PreTrainedConfig) -> None:
        self.processor = processor
        self.config = config

    def limit(self, min_pixels: int | None, max_pixels: int | None) -> None:
        raise UsageError(
            f"--max_pixels and --min_pixels cannot be honoured for model type {self.config.model_type}, "
            "whose processor sets no bound on an image's area. Leave them out."
        )

    def fit(self, images: list[Image.Image]) -> tuple[list[Image.Image], dict[str, Any]]:
        """The images and options to call the processor with."""
        return images, {}

    def size_class(self, width: int, height: int) -> Hashable | None:
        """Images of one class always add the same number of tokens to a prompt. None if that is not known."""
        return None

    def options(self) -> dict[str, Any]:
        """The limits, as options of a call to the processor."""
        return {}

    def seen_size(self, width: int, height: int) -> tuple[int, int] | None:
        """The size in whose pixels the model gives coordinates, if resizing changes that."""
        return None


class PatchGridSizing(Sizing):
    """Qwen: an image keeps its shape, on a grid with one token for each cell."""

    @property
    def _cell(self) -> int:
        return self.processor.image_processor.patch_size * self.processor.image_processor.merge_size

    @property
    def _bounds(self) -> tuple[int, int]:
        size = self.processor.image_processor.size
        return size["shortest_edge"], size["longest_edge"]  # areas, despite their names

    def limit(self, min_pixels: int | None, max_pixels: int | None) -> None:
        _refuse_below(max_pixels, self._cell)
        least, most = self._bounds
        most = max_pixels or max(most, min_pixels or 0)
        self.processor.image_processor.size = SizeDict(shortest_edge=min_pixels or min(least, most), longest_edge=most)

    def fit(self, images: list[Image.Image]) -> tuple[list[Image.Image], dict[str, Any]]:
        if all(self._rounded(*image.size) == self._capped(*image.size) for image in images):
            return images, {}
        resized = [image.resize(self._capped(*image.size), Image.Resampling.BICUBIC) for image in images]
        return resized, {"do_resize": False}

    def size_class(self, width: int, height: int) -> Hashable:
        return math.prod(self._capped(width, height))

    def options(self) -> dict[str, Any]:
        return dict(zip(("min_pixels", "max_pixels"), self._bounds, strict=True))

    def seen_size(self, width: int, height: int) -> tuple[int, int]:
        return self._capped(width, height)

    def _rounded(self, width: int, height: int) -> tuple[int, int]:
        height, width = processor_size(height, width, self._cell, *self._bounds)
        return width, height

    def _capped(self, width: int, height: int) -> tuple[int, int]:
        """The processor rounds small and narrow images up, which can break the cap that it was given."""
        cell, most = self._cell, self._bounds[1]
        width, height = self._rounded(width, height)
        if width * height <= most:
            return width, height
        height, width = fit_within(height, width, cell, min_pixels=0, max_pixels=most)
        longest = most // cell**2 * cell
        return min(max(width, cell), longest), min(max(height, cell), longest)


class TileSizing(Sizing):
    """Idefics3 and SmolVLM: an image is stretched over square tiles, with one more tile for the whole of it."""

    def limit(self, min_pixels: int | None, max_pixels: int | None) -> None:
        images = self.processor.image_processor
        if max_pixels is not None:
            cell = self.config.vision_config.patch_size * self.config.scale_factor
            _refuse_below(max_pixels, cell)
            tile = min(self.config.vision_config.image_size, math.isqrt(max_pixels) // cell * cell)
            across = min(math.isqrt(max_pixels // tile**2 - 1), math.ceil(images.size["longest_edge"] / tile))
            images.do_image_splitting = images.do_image_splitting and across > 1
            images.size = SizeDict(longest_edge=tile * across if images.do_image_splitting else tile)
            images.max_image_size = {"longest_edge": tile}
            self.processor.image_seq_len = (tile // cell) ** 2
        one_tile = images.max_image_size["longest_edge"] ** 2
        if min_pixels is not None and min_pixels > one_tile:
            raise UsageError(
                f"--min_pixels {min_pixels} cannot be honoured: this model guarantees one tile to an image, "
                f"so use at most {one_tile}."
            )

    def size_class(self, width: int, height: int) -> Hashable:
        return self.processor.image_processor.get_number_of_image_patches(height, width, {})


_BY_IMAGE_PROCESSOR = {"Qwen2VL": PatchGridSizing, "Idefics3": TileSizing, "SmolVLM": TileSizing}


def sizing_for(processor: Any, config: PreTrainedConfig) -> Sizing:
    maker = type(getattr(processor, "image_processor", None)).__name__.partition("ImageProcessor")[0]
    return _BY_IMAGE_PROCESSOR.get(maker, Sizing)(processor, config)


def _refuse_below(max_pixels: int | None, cell: int) -> None:
    if max_pixels is not None and max_pixels < cell**2:
        raise UsageError(f"--max_pixels {max_pixels} is less than one image token. Use at least {cell**2}.")
