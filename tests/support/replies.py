"""Rows with replies, and the three supervised losses in plain transformers, one reply at a time."""

import torch
from PIL import Image
from torch.nn.functional import logsigmoid

from tests.support import data, plain
from tests.support.checkpoints import load, load_with_random_head

COMMANDS = ("sft", "dpo", "reward-model")
COLOURS = ("red", "blue")


def columns(row):
    return {"solution": "yes" * (row + 1), "chosen": "ab" * (row + 1), "rejected": f"no, {row}", "margin": row / 10}


def write_rows(folder, sizes=data.MIXED_SIZES):
    return data.write_r1v_file(folder, sizes, columns)


def write_colours(folder, rows=16):
    """Only the image tells the right answer from the wrong one."""
    folder.mkdir()
    for split, shades in (("train", range(0, 4 * rows, 4)), ("test", range(2, 26, 3))):
        records = []
        for row, shade in enumerate(shades):
            right, wrong = COLOURS[:: 1 if row % 2 else -1]
            colour = (250 - shade, shade, 20) if right == "red" else (20, shade, 250 - shade)
            Image.new("RGB", (56, 56), colour).save(folder / f"{split}{row}.png")
            records.append({"image": f"{split}{row}.png", "problem": "?", "solution": right})
            records[-1] |= {"chosen": right, "rejected": wrong}
        data.write_jsonl(folder / f"{split}.jsonl", records)
    return str(folder)


def tokens(processor, reply):
    tokenizer = getattr(processor, "tokenizer", processor)
    # In Gemma and GLM, another token ends a turn than ends a text.
    end = next((own for own in ("<end_of_turn>", "<turn|>", "<|user|>") if own in tokenizer.vocab), tokenizer.eos_token)
    return tokenizer(reply + end, add_special_tokens=False)["input_ids"]


def plain_model(command, folder):
    return load_with_random_head(folder) if command == "reward-model" else load(folder)


def plain_loss(command, model, processor, sizes, reference=None, only=None):
    rows = [row | columns(index) for index, row in enumerate(data.r1v_rows(sizes))]
    rows = rows if only is None else [rows[index] for index in only]

    def log_probs(scorer, row, side):
        return plain.log_probs(scorer, processor, row, tokens(processor, row[side]))[0]

    def reward(row, side):
        if command == "dpo":
            return 0.1 * (log_probs(model, row, side).sum() - log_probs(reference, row, side).sum().detach())
        return plain.values(model, processor, row, tokens(processor, row[side]))[-1] - row["margin"] * (
            side == "chosen"
        )

    if command == "sft":
        return -torch.cat([log_probs(model, row, "solution") for row in rows]).mean()
    return -logsigmoid(torch.stack([reward(row, "chosen") - reward(row, "rejected") for row in rows])).mean()
