"""A model and groups to score."""

import torch

from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.prompt import Group
from open_r1.sharing.config import sharing_config
from open_r1.sharing.head import HeadSettings
from open_r1.sharing.scoring import prepare_model, score
from tests.support import data
from tests.support.checkpoints import load

LENGTHS = [[5, 1, 9], [2, 7], [4, 4, 1, 6], [8]]


class Scored:
    """A prepared model, with uneven completions of uneven rows."""

    def __init__(self, folder, share=True, sizes=data.MIXED_SIZES):
        self.model, processor = load(folder)
        self.path = sharing_config(self.model.config) if share else None
        prepare_model(self.model.train(), self.path)
        self.encoder = PromptEncoder(processor, self.model.config)
        self.rows = data.rows(sizes)
        generator = torch.Generator().manual_seed(0)
        self.groups = [
            Group(
                self.encoder.encode(row["prompt"], row["images"]),
                [torch.randint(256, (length,), generator=generator).tolist() for length in lengths],
            )
            for row, lengths in zip(self.rows, LENGTHS, strict=False)
        ]

    def score(self, groups=None, **settings):
        return score(self.model, groups or self.groups, self.path, HeadSettings(**settings))
