"""A saved model's README.md: what it was trained on, how it scores, and a snippet that asks it as it was trained.

A card is handed on, so it holds no row of the data and no path of this machine.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import yaml

from open_r1.data.chats import Template, as_parts, texts
from open_r1.runs import card_edits, checkpoints, final_model
from open_r1.runs.drafts import listed_files, read_manifest
from open_r1.runs.privacy import is_hub_name, without_folders, without_paths
from open_r1.tools.options import MAX_TURNS
from open_r1.utils.files import Record, markdown_text, write_text

logger = logging.getLogger(__name__)

_SCORES_HEADER = "| measured on | how | score |\n| --- | --- | --- |\n"
_NO_SCORES = "It has not been scored yet.\n"  # in a card of format version 2
_QUESTION = "Your question?"
_LOADS_FROM = "name = {}  # the model's folder, or its name on the Hub\n"


@dataclass(frozen=True)
class ModelCard:
    """The facts of a card. A model's manifest keeps them, so that a merged model can have its adapter's."""

    base_model: str
    prompt: Record  # the content of prompt_settings.json
    takes_images: bool
    end_tokens: Sequence[int]
    is_reward_model: bool = False
    adapter: str | None = None  # "adapter", or "merged"
    method: str | None = None
    step: int | None = None
    teacher: str | None = None
    data: Sequence[str] = ()
    rows: int | None = None
    tasks: Sequence[str] = ()
    rewards: Mapping[str, float] = field(default_factory=dict)  # each one's weight
    settings: Record = field(default_factory=dict)  # the main ones
    prompt_form: str = "question"  # which goes into the template; or a ready "chat", or plain "text"
    has_images: bool = True
    scores: Sequence[Sequence[str]] = ()  # each what it was measured on, how, and the score
    has_videos: bool = False

    @classmethod
    def saved_in(cls, folder: Path) -> "ModelCard | None":
        for manifest in (folder / checkpoints.MANIFEST, folder / final_model.MANIFEST):
            if listed_files(manifest) is not None and (facts := read_manifest(manifest).get("card")):
                return cls(**{f.name: facts[f.name] for f in fields(cls) if f.name in facts})
        return None

    def record(self) -> dict[str, Any]:
        """The facts without this machine's paths."""
        names = {
            "base_model": without_folders(self.base_model),
            "teacher": self.teacher and without_folders(self.teacher),
            "data": list(map(without_folders, self.data)),
            "rewards": {without_folders(name): weight for name, weight in self.rewards.items()},
        }
        return without_paths(asdict(self)) | names

    def text(self, title: str, metadata: Record | None = None) -> str:
        """Render the card. `metadata` adds to the header, such as a `license` or more `tags`."""
        card = replace(self, **self.record())
        source = (resources.files("open_r1.runs") / "model_card.md.jinja").read_text(encoding="utf-8")
        environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
        environment.filters |= {"text": lambda value: markdown_text(str(value)), "python": _as_python, "block": _block}
        tag = card.prompt.get("think_tag") or "think"
        template = Template(card.prompt.get("question_template"), card.prompt.get("system_prompt"), tag)
        has_image = card.takes_images and card.has_images and card.prompt_form != "text"
        columns = {name: f"Your {name}" for name in template.field_names}
        asking = [{"role": "user", "content": _QUESTION}]
        chat = template.ask(asking, {"image": int(has_image)}, card.prompt_form != "question", columns)
        is_agent = bool(card.prompt.get("environment")) and not card.is_reward_model
        if is_agent and card.prompt_form == "chat":  # a level has no question
            chat = [*chat[:-1], {"role": "user", "content": []}]
        text = environment.from_string(source).render(
            card=card,
            header=yaml.safe_dump(card._header(metadata or {}), sort_keys=False, allow_unicode=True),
            title=title,
            loads_from=_LOADS_FROM.format("'.'"),
            template=template,
            asked="\n".join(texts(chat)),
            messages=None if card.prompt_form == "text" else card._messages(chat),
            has_image=has_image or (is_agent and card.takes_images),
            is_agent=is_agent,
            row_images=int(has_image and card.prompt_form == "question"),
            default_turns=MAX_TURNS,
            scores=_SCORES_HEADER + "".join(map(_score_line, card.scores)) + card_edits.END_OF_SCORES,
        )
        return card_edits.stamped(text)

    def write(self, folder: Path, title: str, metadata: Record | None = None) -> None:
        write_text(folder / card_edits.FILE, self.text(title, metadata))

    def _header(self, metadata: Record) -> dict[str, Any]:
        """Build the YAML header. The Hub refuses a base model or a dataset that is not one of its names."""
        header: dict[str, Any] = {"library_name": "peft" if self.adapter == "adapter" else "transformers"}
        if not self.is_reward_model:
            header["pipeline_tag"] = "image-text-to-text" if self.takes_images else "text-generation"
        if is_hub_name(self.base_model):
            header["base_model"] = self.base_model
        if datasets := list(filter(is_hub_name, self.data)):
            header["datasets"] = datasets
        tags = ["generated_from_trainer", "open-r1", *metadata.get("tags", ())]
        return header | dict(metadata) | {"tags": list(dict.fromkeys(tags))}

    def _messages(self, chat: Sequence[Record]) -> list[str]:
        """Each message as Python, in which `image` is a variable."""

        def content(message: Record) -> str:
            if not self.takes_images:
                return _as_python("".join(texts([dict(message)])))
            parts = as_parts(message["content"])
            shown = ('{"type": "image", "image": image}' if p["type"] == "image" else _as_python(p) for p in parts)
            return f"[{', '.join(shown)}]"

        return [f'{{"role": {_as_python(message["role"])}, "content": {content(message)}}}' for message in chat]


def on_the_hub(text: str, repository: str) -> str:
    """Return a card whose snippet loads the model by its name on the Hub."""
    return text.replace(_LOADS_FROM.format("'.'"), _LOADS_FROM.format(_as_python(repository)))


def add_score(folder: Path, cells: Sequence[str], weights: str | None) -> None:
    """Add a line to the scores in a model's card. It replaces one of the same data and metric, asked alike.

    `cells` say what it was measured on, how, and the score, whose first word is the metric.
    """
    file = folder / card_edits.FILE
    before, mark, after = card_edits.read(folder).rpartition(card_edits.END_OF_SCORES)
    if not mark:
        return
    line = _score_line(cells, card_edits.score_mark(weights))
    key = f"{_score_line(cells[:2]).rstrip()} {markdown_text(cells[2].split()[0])} "
    kept = [own for own in before.splitlines(keepends=True) if not own.startswith(key)]
    try:
        write_text(file, "".join(_SCORES_HEADER if own == _NO_SCORES else own for own in kept) + line + mark + after)
    except OSError as error:  # such as a colleague's folder
        logger.warning(f"The score is not added to {file}: {error.strerror}.")
    else:
        logger.info(f"Added the score to the model's card, {file}.")


def _score_line(cells: Sequence[str], mark: str = "") -> str:
    return f"| {' | '.join(map(markdown_text, cells))} {mark}|\n"


def _as_python(value: Any) -> str:
    """A literal that cannot end the code block around it."""
    return repr(value).replace("```", "`\\x60`")


def _block(text: str) -> str:
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{fence}text\n{text}\n{fence}"
