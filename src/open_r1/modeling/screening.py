"""One pass over the data before any weights load: bad rows stop the run, long ones are set aside."""

import logging
from dataclasses import dataclass

from tqdm import tqdm

from open_r1.data.example import Place
from open_r1.data.examples import Examples
from open_r1.data.images import image_size
from open_r1.modeling.encoding import PromptEncoder

logger = logging.getLogger(__name__)

_ROWS_NAMED_IN_WARNING = 5


@dataclass(frozen=True)
class ScreenedRows:
    examples: Examples
    usable: list[int]
    too_long: dict[Place, int]  # the prompt tokens that each skipped row needs
    rows_with_images: int
    column_names: list[str]  # every column that any row has

    @property
    def mixes_text_and_images(self) -> bool:
        return 0 < self.rows_with_images < len(self.usable)


def screen(examples: Examples, encoder: PromptEncoder, max_prompt_length: int | None = None) -> ScreenedRows:
    usable, too_long, rows_with_images = [], {}, 0
    column_names: dict[str, None] = {}
    for example in tqdm(examples, desc="Checking rows", unit="row", delay=3, leave=False):
        with example.place.named_in_errors():
            sizes = [image_size(image) for image in example.images]
            encoder.check(example.prompt, sizes)
            if max_prompt_length is not None and (length := encoder.length(example.prompt, sizes)) > max_prompt_length:
                too_long[example.place] = length
                continue
        usable.append(example.place.row)
        rows_with_images += bool(sizes)
        column_names |= dict.fromkeys(example.columns)
    if too_long:
        named = [f"{place} needs {length}" for place, length in list(too_long.items())[:_ROWS_NAMED_IN_WARNING]]
        logger.warning(
            f"Skipping {len(too_long)} of {len(examples)} rows whose prompts are longer than --max_prompt_length "
            f"{max_prompt_length}: {'; '.join(named)}{'; …' if len(too_long) > len(named) else ''}. "
            f"To keep them all, raise it to {max(too_long.values())} or lower --max_pixels."
        )
    return ScreenedRows(examples, usable, too_long, rows_with_images, list(column_names))
