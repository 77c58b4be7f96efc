"""Tiny models that call tools, an environment, and plain transformers on a whole trajectory."""

import json
from pathlib import Path

import torch
from PIL import Image
from torch.nn.functional import pad

from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.prompt import by_prompt
from open_r1.modeling.rows import LoadedRow
from open_r1.sampling.decoding import Decoding
from open_r1.sampling.rounds import Written, play_in_rounds
from open_r1.sampling.sampler import Sampler
from open_r1.sampling.settings import SamplingSettings
from open_r1.sharing.config import sharing_config
from open_r1.sharing.scoring import prepare_model
from open_r1.tools.interaction import interaction_of
from open_r1.tools.options import TurnOptions
from tests.support import data, plain
from tests.support.checkpoints import load


def call(name="zoom", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


# Four crops of one size, a larger one, and an empty one. The labels only make each a token of its own.
BOXES = [
    [0, 0, 500, 500],
    [500, 0, 1000, 500],
    [0, 500, 500, 1000],
    [500, 500, 1000, 1000],
    [0, 0, 1000, 1000],
    [9] * 4,
]
CALLS = [call(bbox_2d=box, label=str(label)) for box in BOXES for label in range(20)]


def save_caller(source, folder):
    """The checkpoint with `CALLS` as tokens, so that a random model makes a call in most turns."""
    model, processor = load(source)
    tokenizer = getattr(processor, "tokenizer", processor)
    known = len(tokenizer)
    tokenizer.add_tokens(CALLS)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[known:].normal_(std=table.weight[:known].std().item(), generator=torch.manual_seed(0))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


class Pictures:
    """Answers a turn by its length: with one of two pictures of one size, with text, or not at all."""

    def reset(self, solution):
        self.steps = []

    def step(self, text):
        self.steps.append(text)
        answers = [data.picture((56, 56), 1), ["See ", data.picture((56, 56), 2), "."], "Go on.", None]
        return answers[len(text) % 4]


class Words(Pictures):
    def step(self, text):
        return None if len(text) % 4 == 3 else "Go on" + "." * len(text)


class Player:
    """A prepared model with an interaction, for playing episodes outside a trainer."""

    def __init__(
        self, folder, factory=None, template=None, sizes=data.ONE_IMAGE_EACH[:2], tokens=200, pixels=(), **options
    ):
        self.model, self.processor = load(folder)
        self.processor.chat_template = template or self.processor.chat_template
        self.path = sharing_config(self.model.config)
        prepare_model(self.model, self.path)
        self.encoder, self.tokenizer = (
            (encoder := PromptEncoder(self.processor, self.model.config, **dict(pixels))),
            encoder.tokenizer,
        )
        self.interaction = interaction_of(TurnOptions(**options), encoder, self.model.config, factory)
        ends = encoder.end_token_ids(self.model.generation_config)
        self.settings = SamplingSettings(tokens, ends, encoder.placeholder_ids)
        self.data = data.rows(sizes)
        self.rows = [self._row(row) for row in self.data]

    def _row(self, row):
        sizes = [self.encoder.seen_size(image.size) for image in row["images"]]
        columns = {"solution": row["solution"], "images": row["images"], "seen_image_sizes": sizes}
        example = data.example(row)
        return LoadedRow(example, row["images"], self.encoder.encode(row["prompt"], row["images"]), columns)

    def play(self, count=4, share=True, decoding="eager", settings=None, **options):
        settings = settings or self.settings
        episodes = self.interaction.begin([row for row in self.rows for _ in range(count)], settings)
        self.sampler = Sampler(settings, self.path if share else None, decoding=Decoding(decoding, **options))
        groups = by_prompt(episodes)
        self.sampler.play(self.model, groups, seeds=list(range(len(groups))))
        return episodes

    def replay(self, *scripts, row=0):
        """An episode for each script, which lists the text of its turns. Each turn gets an end token."""
        episodes = self.interaction.begin([self.rows[row]] * len(scripts), self.settings)
        replay(episodes, [[self.tokens(text) for text in script] for script in scripts])
        return episodes

    def tokens(self, text):
        return [*self.tokenizer.encode(text, add_special_tokens=False), self.tokenizer.eos_token_id]

    def shown(self, episode):
        """What the model read after the prompt, with each run of image tokens as one."""
        ids = [token for part in episode.segments for token in getattr(part, "token_ids", part)]
        pairs = zip([None, *ids], ids, strict=False)
        return self.tokenizer.decode([b for a, b in pairs if not (a == b and b in self.encoder.placeholder_ids)])


def replay(episodes, scripts):
    turns = {episode: iter(script) for episode, script in zip(episodes, scripts, strict=True)}
    play_in_rounds(episodes, lambda playing, _: [Written(next(turns[one])) for one in playing], lambda count: [count])


def trajectory_log_probs(model, processor, row, token_ids, generated, images, prompt_ids=None):
    """Of the tokens that the model wrote, from one call of plain transformers on the whole trajectory."""
    inputs = plain.prompt_inputs(processor, row)
    prompt = inputs.pop("input_ids") if prompt_ids is None else prompt_ids.view(1, -1)
    media = [inputs, *(plain.prompt_inputs(processor, {"prompt": data.chat("", 1), "images": [one]}) for one in images)]
    names = {name for part in media for name in part} - {"input_ids", "attention_mask", *plain.TOKEN_TYPES}
    axis = int(model.config.model_type in ("idefics3", "smolvlm"))
    whole = {name: _joined([part[name] for part in media if name in part], axis) for name in names}
    ids = torch.cat([prompt, torch.tensor([token_ids])], dim=1)
    for name in inputs.keys() & plain.TOKEN_TYPES:
        whole[name] = (ids == model.config.image_token_id).long()
    logits = model(input_ids=ids, **whole, use_cache=False).logits[0, -len(token_ids) - 1 : -1]
    return logits.log_softmax(-1)[range(len(token_ids)), token_ids][torch.tensor(generated).bool()]


def _joined(parts, axis):
    if not torch.is_tensor(parts[0]):
        return [item for part in parts for item in part]
    if axis == 0 and parts[0].dim() == 5:  # LLaVA-OneVision's tiles
        parts = [pad(part, (0, 0) * 3 + (0, max(one.size(1) for one in parts) - part.size(1))) for part in parts]
    return torch.cat(parts, dim=axis)


def recorded_log_probs(model, processor, rows, record, run, prompt_ids=None):
    images = [Image.open(Path(run, "rollouts", file)) for turn in record["turns"] for file in turn["images"]]
    given = record["completion_ids"], record["generated"], images, prompt_ids
    return trajectory_log_probs(model, processor, rows[record["row"]], *given)


def backpropagate_advantages(model, processor, rows, records, run):
    """The gradient of GRPO's first step."""
    for record in records:
        own = recorded_log_probs(model, processor, rows, record, run)
        (-record["advantage"] * own.mean() / len(records)).backward()
