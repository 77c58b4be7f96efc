"""Functions that change the algorithm, and the plain gradients that they should give."""

import torch
from PIL import ImageOps

from tests.support import plain


def shifted(rewards, **context):
    """Not 0 where a group's rewards are equal, and dependent on every process's groups."""
    return rewards - rewards.nanmean() + 0.25


def coupled_loss(log_probs, advantages, entropies, mask, **context):
    """Each token's loss depends on every other's entropy, and has a gradient where the advantage is 0."""
    return -(advantages + 0.5) * log_probs * entropies / entropies[mask].mean()


def plain_coupled_loss(model, processor, rows, records):
    """Of one micro-batch."""
    scored = [plain.log_probs(model, processor, rows[record["row"]], record["completion_ids"]) for record in records]
    mean_entropy = torch.cat([entropies for _, entropies in scored]).mean()
    losses = [
        (-(record["advantage"] + 0.5) * log_probs * entropies / mean_entropy).mean()
        for record, (log_probs, entropies) in zip(records, scored, strict=True)
    ]
    return sum(losses) / len(losses)


def inverted_odd_ones(images, count, **context):
    return [[ImageOps.invert(image) for image in images] if place % 2 else None for place in range(count)]


def with_inverted_images(rows, records):
    """Rows and records in which a completion that was altered has a row of its own."""
    inverted = [row | {"images": list(map(ImageOps.invert, row["images"]))} for row in rows]
    moved = [record | {"row": record["row"] + len(rows) * record.get("altered", False)} for record in records]
    return [*rows, *inverted], moved


def last_rows(scheduled, usable_rows, **context):
    return usable_rows[::-1][: len(scheduled)]


def inverted(images):
    return list(map(ImageOps.invert, images))


def perception_loss(log_probs, contrast_log_probs, advantages):
    return -advantages * log_probs - 0.3 * (log_probs - contrast_log_probs).square() + 0.1 * contrast_log_probs


def plain_perception_loss(model, processor, rows, records):
    losses = []
    for record in records:
        row = rows[record["row"]]
        own, other = (
            plain.log_probs(model, processor, row | {"images": images}, record["completion_ids"])[0]
            for images in (row["images"], inverted(row["images"]))
        )
        losses.append(perception_loss(own, other, record["advantage"]).mean())
    return sum(losses) / len(losses)
