"""`--max_pixels` and `--min_pixels`, for each way that processors size images.

Limits are written into the processor, so that they are saved with every checkpoint.
"""

import math
from collections.abc import Hashable
from typing import Any

from PIL import Image
from transformers import PreTrainedConfig
from transformers.image_processing_utils import select_best_resolution
from transformers.image_utils import SizeDict
from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size as gemma_size
from transformers.models.glm4v.image_processing_glm4v import smart_resize as glm_size
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize as processor_size

from open_r1.utils.errors import UsageError

_LONGEST_ASPECT = 200  # Qwen's processor refuses more, and others would run out of memory
_THICKEST_STRIP = 64  # a thinner one is stretched up to this; past it, the long side shrinks instead
_FRAMES = 2  # in a patch
MOST_TOKENS_IN_A_FRAME = 768  # by default, as in qwen-vl-utils


def within_aspect(width: int, height: int) -> tuple[int, int]:
    """The size that a strip is stretched to. Any other image keeps its own."""
    short, long = sorted((width, height))
    short = max(short, min(math.ceil(long / _LONGEST_ASPECT), _THICKEST_STRIP))
    long = min(long, short * _LONGEST_ASPECT)
    return (long, short) if width > height else (short, long)


def resized(image: Image.Image, size: tuple[int, int], resample: int | None = None) -> Image.Image:
    """The image at `size`. `Image.resize` would copy one that has it already."""
    return image if image.size == size else image.resize(size, resample)


class Sizing:
    """How a processor sizes images. This base class serves a processor that is not known, or a plain tokenizer."""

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
        """A key under which images always add the same number of tokens to a prompt, or None if none is known."""
        return None

    def options(self) -> dict[str, Any]:
        """The limits, as options of a call to the processor."""
        return {}

    def seen_size(self, width: int, height: int) -> tuple[int, int] | None:
        """The size in whose pixels the model gives coordinates, if resizing changes that."""
        return None

    def sufficient_size(self, width: int, height: int) -> tuple[int, int]:
        """A size of the same shape that has as much detail as the processor keeps, however it stretches that."""
        scale = min(self._longest_side / min(width, height), 1)
        return round(width * scale), round(height * scale)

    @property
    def _longest_side(self) -> float:
        """The side of a square with all the pixels that the processor can keep."""
        return math.inf

    def adds_up(self, images: int) -> bool:
        """Whether each of a prompt's images has as many tokens as it would alone."""
        return True

    def spaced(self, rendered: str) -> str:
        """The text with any whitespace that the processor puts around images, which merges with its neighbours."""
        return rendered


class PatchGridSizing(Sizing):
    """Qwen: an image keeps its shape, on a grid with one token for each cell."""

    @property
    def cell(self) -> int:
        return self.processor.image_processor.patch_size * self.processor.image_processor.merge_size

    @property
    def _bounds(self) -> tuple[int, int]:
        size = self.processor.image_processor.size
        return size["shortest_edge"], size["longest_edge"]  # areas, despite their names

    def limit(self, min_pixels: int | None, max_pixels: int | None) -> None:
        _refuse_below(max_pixels, self.cell)
        min_area, max_area = self._bounds
        max_area = max_pixels or max(max_area, min_pixels or 0)
        self.processor.image_processor.size = SizeDict(
            shortest_edge=min_pixels or min(min_area, max_area), longest_edge=max_area
        )

    def fit(self, images: list[Image.Image]) -> tuple[list[Image.Image], dict[str, Any]]:
        if all(self._rounded(*image.size) == self._capped(*image.size) for image in images):
            return images, {}
        capped = [resized(image, self._capped(*image.size), Image.Resampling.BICUBIC) for image in images]
        return capped, {"do_resize": False}

    def size_class(self, width: int, height: int) -> Hashable:
        return math.prod(self._capped(width, height))

    def options(self) -> dict[str, Any]:
        size = self.processor.image_processor.size
        return {"size": {name: size[name] for name in ("shortest_edge", "longest_edge")}}

    def seen_size(self, width: int, height: int) -> tuple[int, int]:
        return self._capped(width, height)

    def sufficient_size(self, width: int, height: int) -> tuple[int, int]:
        return self._capped(*within_aspect(width, height))

    def frame_size(
        self, width: int, height: int, max_frame_pixels: int | None, min_frame_pixels: int | None = None
    ) -> tuple[int, int]:
        """The size of a video's frames, within an image's bounds and their own."""
        _refuse_below(max_frame_pixels, self.cell, "--max_frame_pixels")
        min_area, max_area = self._bounds
        min_area = min_frame_pixels or min_area
        max_area = min(max_area, max_frame_pixels or max(min_area, MOST_TOKENS_IN_A_FRAME * self.cell**2))
        return self._capped(width, height, (min(min_area, max_area), max_area))

    def _rounded(self, width: int, height: int, bounds: tuple[int, int] | None = None) -> tuple[int, int]:
        height, width = processor_size(height, width, self.cell, *bounds or self._bounds)
        return width, height

    def _capped(self, width: int, height: int, bounds: tuple[int, int] | None = None) -> tuple[int, int]:
        """The processor's size, held to its cap, which rounding small and narrow images up can break."""
        cell, max_area = self.cell, (bounds or self._bounds)[1]
        width, height = self._rounded(width, height, bounds)
        if width * height <= max_area:
            return width, height
        height, width = processor_size(height, width, cell, min_pixels=0, max_pixels=max_area)
        longest = max_area // cell**2 * cell
        return min(width, longest), min(height, longest)


class GlmGridSizing(PatchGridSizing):
    """GLM: Qwen's grid, with bounds that count an image twice, as the two frames of a patch."""

    @property
    def _bounds(self) -> tuple[int, int]:
        min_volume, max_volume = super()._bounds
        return min_volume // _FRAMES, max_volume // _FRAMES

    def limit(self, min_pixels: int | None, max_pixels: int | None) -> None:
        super().limit(min_pixels, max_pixels)
        min_area, max_area = super()._bounds
        self.processor.image_processor.size = SizeDict(
            shortest_edge=_FRAMES * min_area, longest_edge=_FRAMES * max_area
        )

    def _rounded(self, width: int, height: int, bounds: tuple[int, int] | None = None) -> tuple[int, int]:
        volumes = (_FRAMES * area for area in bounds or self._bounds)
        height, width = glm_size(_FRAMES, height, width, _FRAMES, self.cell, *volumes)
        return width, height


class OneTileSizing(Sizing):
    """Gemma 3: every image is stretched over one square tile, unless the checkpoint adds crops by pan and scan."""

    def limit(self, min_pixels: int | None, max_pixels: int | None) -> None:
        tile = self.config.vision_config.image_size**2
        _refuse_above_one_tile(min_pixels, tile)
        if max_pixels is not None:
            _refuse_below_tiles(max_pixels, tile)
            self.processor.image_processor.do_pan_and_scan = False

    def size_class(self, width: int, height: int) -> Hashable | None:
        return None if self.processor.image_processor.do_pan_and_scan else "one tile"

    @property
    def _longest_side(self) -> float:
        return math.inf if self.processor.image_processor.do_pan_and_scan else self.config.vision_config.image_size

    def spaced(self, rendered: str) -> str:
        return rendered.replace(self.processor.boi_token, f"\n\n{self.processor.boi_token}\n\n")


class TokenBudgetSizing(Sizing):
    """Gemma 4: an image keeps its shape, and is scaled up or down to fill one of a few budgets of tokens."""

    _BUDGETS = (70, 140, 280, 560, 1120)

    def limit(self, min_pixels: int | None, max_pixels: int | None) -> None:
        images = self.processor.image_processor
        areas = {budget: budget * (images.patch_size * images.pooling_kernel_size) ** 2 for budget in self._BUDGETS}
        fitting = [budget for budget, area in areas.items() if (min_pixels or 0) <= area <= (max_pixels or area)]
        if not fitting:
            raise UsageError(
                f"--min_pixels and --max_pixels cannot be honoured: {self.config.model_type} scales every image to "
                f"one of the areas {', '.join(map(str, areas.values()))}. Let them include one."
            )
        images.max_soft_tokens = min(fitting, key=lambda budget: abs(budget - images.max_soft_tokens))

    def size_class(self, width: int, height: int) -> Hashable:
        images = self.processor.image_processor
        patches = images.max_soft_tokens * images.pooling_kernel_size**2
        return math.prod(gemma_size(height, width, images.patch_size, patches, images.pooling_kernel_size))

    @property
    def _longest_side(self) -> float:
        images = self.processor.image_processor
        return math.sqrt(images.max_soft_tokens) * images.patch_size * images.pooling_kernel_size

    def options(self) -> dict[str, Any]:
        return {"max_soft_tokens": self.processor.image_processor.max_soft_tokens}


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
        _refuse_above_one_tile(min_pixels, images.max_image_size["longest_edge"] ** 2)

    def size_class(self, width: int, height: int) -> Hashable:
        return self.processor.image_processor.get_number_of_image_patches(height, width, {})

    @property
    def _longest_side(self) -> float:
        images = self.processor.image_processor
        return max(images.size["longest_edge"], images.max_image_size["longest_edge"])


class InternTileSizing(Sizing):
    """InternVL: tiles of a fixed size, with one more for the whole image if there are several."""

    def limit(self, min_pixels: int | None, max_pixels: int | None) -> None:
        images = self.processor.image_processor
        tile = images.size["height"] * images.size["width"]
        _refuse_above_one_tile(min_pixels, tile)
        if max_pixels is not None:
            _refuse_below_tiles(max_pixels, tile)
            images.max_patches = min(images.max_patches, max(max_pixels // tile - 1, 1))
            images.min_patches = min(images.min_patches, images.max_patches)

    def size_class(self, width: int, height: int) -> Hashable:
        return self.processor.image_processor.get_number_of_image_patches(height, width, {"crop_to_patches": True})

    @property
    def _longest_side(self) -> float:
        images = self.processor.image_processor
        return math.sqrt(images.max_patches * images.size["height"] * images.size["width"])


class AnyResolutionSizing(Sizing):
    """LLaVA-OneVision: a lone image gets the best of several grids of tiles, and one tile for the whole of it.

    The model has its own list of grids, so we leave the processor's alone, and shrink an image until a small one wins.
    """

    def limit(self, min_pixels: int | None, max_pixels: int | None) -> None:
        _refuse_above_one_tile(min_pixels, self._tile)
        if max_pixels is not None:
            _refuse_below_tiles(max_pixels, self._tile + min(map(math.prod, self._grids)))
            self.processor.image_processor.largest_grid_area = max_pixels - self._tile

    def fit(self, images: list[Image.Image]) -> tuple[list[Image.Image], dict[str, Any]]:
        if len(images) > 1:
            return images, {}
        return [resized(image, self._shrunk(*image.size), Image.Resampling.BICUBIC) for image in images], {}

    def size_class(self, width: int, height: int) -> Hashable:
        size = self._shrunk(width, height)[::-1]
        return self.processor._get_num_multimodal_tokens(image_sizes=[size]).num_image_tokens[0]

    def adds_up(self, images: int) -> bool:
        return images < 2  # several get one tile each

    @property
    def _longest_side(self) -> float:
        largest = getattr(self.processor.image_processor, "largest_grid_area", math.inf)
        return math.sqrt(min(largest, max(map(math.prod, self._grids))))

    @property
    def _tile(self) -> int:
        return self.config.vision_config.image_size**2

    @property
    def _grids(self) -> list[list[int]]:
        return self.processor.image_processor.image_grid_pinpoints  # each its height and width

    def _shrunk(self, width: int, height: int) -> tuple[int, int]:
        largest = getattr(self.processor.image_processor, "largest_grid_area", math.inf)
        while math.prod(select_best_resolution((height, width), self._grids)) > largest:
            tall, wide = select_best_resolution((height, width), [g for g in self._grids if math.prod(g) <= largest])
            scale = min(wide / width, tall / height, 0.99)
            width, height = max(int(width * scale), 1), max(int(height * scale), 1)
        return width, height


_BY_IMAGE_PROCESSOR = {
    "Qwen2VL": PatchGridSizing,
    "Glm4v": GlmGridSizing,
    "Glm46V": GlmGridSizing,
    "Gemma3": OneTileSizing,
    "Gemma4": TokenBudgetSizing,
    "Gemma4Unified": TokenBudgetSizing,
    "Idefics3": TileSizing,
    "SmolVLM": TileSizing,
    "GotOcr2": InternTileSizing,
    "LlavaOnevision": AnyResolutionSizing,
}


def sizing_for(processor: Any, config: PreTrainedConfig) -> Sizing:
    maker = type(getattr(processor, "image_processor", None)).__name__.partition("ImageProcessor")[0]
    return _BY_IMAGE_PROCESSOR.get(maker, Sizing)(processor, config)


def _refuse_below(max_pixels: int | None, cell: int, flag: str = "--max_pixels") -> None:
    if max_pixels is not None and max_pixels < cell**2:
        raise UsageError(f"{flag} {max_pixels} is less than one image token. Use at least {cell**2}.")


def _refuse_below_tiles(max_pixels: int, least: int) -> None:
    if max_pixels < least:
        raise UsageError(f"--max_pixels {max_pixels} is less than this model's tiles take. Use at least {least}.")


def _refuse_above_one_tile(min_pixels: int | None, tile: int) -> None:
    if min_pixels is not None and min_pixels > tile:
        raise UsageError(
            f"--min_pixels {min_pixels} cannot be honoured: this model guarantees one tile to an image, "
            f"so use at most {tile}."
        )
