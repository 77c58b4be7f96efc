"""Environments that pay, rules for the history, and plain transformers on each turn's own context."""

import itertools
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from tests.support import data, plain
from tests.support.turns import _joined


class Maze:
    """Shows a new screen in every turn. A turn's length decides what it pays, and sometimes ends the game."""

    def reset(self, seed):
        self.rng, self.steps, self.is_closed = random.Random(seed), [], False
        return ["Start: ", self._screen(0), "."], {}

    def step(self, text):
        self.steps.append(text)
        size = sum(text.encode())
        screen = [f"Step {len(self.steps)} ", self._screen(size % 2)] if size % 5 else "No screen."
        return screen, size % 3 / 2, len(self.steps) > 2 and size % 4 == 0, False, {}

    def close(self):
        self.is_closed = True

    def _screen(self, variant):
        return np.asarray(data.picture((56, 56), 2 * self.rng.randrange(1000) + variant))


def two_rounds(turns):
    """The last two screens with the move between them, and before those a line for each older move."""
    lines = [f"Move {number}: {turn['text'][:2]!a}" for number, turn in enumerate(turns[1:-3:2], start=1)]
    return [{"role": "user", "text": "\n".join(lines)}, *turns[-3:]] if lines else turns


def newest_images(count):
    """`--keep_images`, as a rule on `parts`."""

    def rule(turns):
        older = max(sum(not isinstance(part, str) for turn in turns for part in turn["parts"]) - count, 0)
        numbers = itertools.count()
        return [t | {"parts": [p for p in t["parts"] if isinstance(p, str) or next(numbers) >= older]} for t in turns]

    return rule


def last_two_rounds(turns):
    """`two_rounds`, as a rule on `parts`."""
    first, *later = two_rounds(turns)
    return [first | {"parts": [first["text"], "\n", *later[0]["parts"]]}, *later[1:]] if "parts" not in first else turns


def recorded_turns(record, folder):
    """A record's turns, each with its `parts`, and the model's with its `ids`."""
    runs = itertools.groupby(zip(record["completion_ids"], record["generated"], strict=True), lambda pair: pair[1])
    written, turns = ([token for token, _ in run] for is_written, run in runs if is_written), []
    for turn in record["turns"]:
        parts, start = [], 0
        for file, at in zip(turn["images"], turn.get("image_places", ()), strict=True):
            parts += [turn["text"][start:at], Image.open(Path(folder, file))]
            start = at
        parts = [part for part in (*parts, turn["text"][start:]) if part != ""]
        turns.append(turn | {"parts": parts} | ({"ids": next(written)} if turn["role"] == "assistant" else {}))
    return turns


def log_probs_by_turn(model, processor, row, turns, rule):
    """Of each turn that the model wrote, from one call of plain transformers on what `rule` shows of the earlier."""
    return [
        _log_probs(model, processor, row, rule(turns[:index]), turn["ids"])
        for index, turn in enumerate(turns)
        if turn["role"] == "assistant"
    ]


def _log_probs(model, processor, row, shown, written):
    tokenizer, mark = processor.tokenizer, "MOVE"
    ends = {*np.ravel(model.generation_config.eos_token_id or ()).tolist(), tokenizer.eos_token_id}
    *chat, question = row["prompt"]
    chat, replies = [*chat, question | {"content": list(question["content"])}], []
    for index, turn in enumerate(shown):
        parts = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in turn["parts"]]
        if turn["role"] == "assistant":
            chat.append({"role": "assistant", "content": [{"type": "text", "text": mark}]})
            replies.append(turn["ids"])
        elif index:
            chat.append({"role": "user", "content": parts or [{"type": "text", "text": ""}]})
        else:
            chat[-1]["content"] += parts
    images = iter([*row["images"], *(part for turn in shown for part in turn["parts"] if not isinstance(part, str))])
    ids, media = [], []
    starts = [index for index, message in enumerate(chat) if message["role"] == "assistant"]
    for (start, end), before in zip(itertools.pairwise([0, *starts, len(chat)]), [None, *replies], strict=True):
        own = [next(images) for message in chat[start:end] for part in message["content"] if part["type"] == "image"]
        piece = _rendered(processor, chat[:end]).rpartition(mark)[2]
        is_first = before is None and not (tokenizer.bos_token and piece.startswith(tokenizer.bos_token))
        inputs = dict(processor(text=[piece], images=[own] if own else None, add_special_tokens=is_first))
        inputs = {name: value if name == "batch_num_images" else _tensor(value) for name, value in inputs.items()}
        tokens = inputs.pop("input_ids")[0].tolist()
        if before and before[-1] in ends:  # it takes the place of the template's
            first = next(index for index, token in enumerate(tokens) if tokenizer.decode([token]).strip())
            tokens = tokens[first + 1 :]
        ids += [*(before or ()), *tokens]
        media.append(inputs)
    names = {name for part in media for name in part} - {"attention_mask", *plain.TOKEN_TYPES}
    axis = int(model.config.model_type in ("idefics3", "smolvlm"))
    whole = {name: _joined([part[name] for part in media if name in part], axis) for name in names}
    ids = torch.tensor([ids + written])
    for name in {name for part in media for name in part} & set(plain.TOKEN_TYPES):
        whole[name] = (ids == model.config.image_token_id).long()
    logits = model(input_ids=ids, **whole, use_cache=False).logits[0, -len(written) - 1 : -1]
    return logits.log_softmax(-1)[range(len(written)), written]


def _rendered(processor, chat):
    text = processor.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    if "[{'type'" not in text:  # some templates take a reply only as a string
        return text
    as_text = [one | {"content": one["content"][0]["text"]} if one["role"] == "assistant" else one for one in chat]
    return processor.apply_chat_template(as_text, tokenize=False, add_generation_prompt=True)


def _tensor(value):
    return value if torch.is_tensor(value) else torch.as_tensor(np.array(value))


def backpropagate_advantages(model, processor, rows, records, run, rule):
    """The gradient of GRPO's first step."""
    for record in records:
        turns = recorded_turns(record, Path(run, "rollouts"))
        own = torch.cat(log_probs_by_turn(model, processor, rows[record["row"]], turns, rule))
        (-record["advantage"] * own.mean() / len(records)).backward()
