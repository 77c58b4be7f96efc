"""A saved model's README.md: what it was trained on, how it scores, and a snippet that asks it as it was trained."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import yaml

from open_r1.data.chats import Template, as_parts, texts
from open_r1.evaluation.results import asked_in_words, data_in_words
from open_r1.evaluation.table import markdown_text
from open_r1.runs import checkpoints, final_model
from open_r1.runs.drafts import listed_files, read_manifest
from open_r1.runs.files import Record, write_text

logger = logging.getLogger(__name__)

_FILE = "README.md"
_END_OF_SCORES = "\n<!-- open-r1 eval adds its scores above this line. -->\n"
_SCORES_HEADER = "| measured on | how | score |\n| --- | --- | --- |\n"
_NO_SCORES = "It has not been scored yet.\n"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class ModelCard:
    """The facts. A model's manifest keeps them, so that a merged model can have its adapter's."""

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
    example: Any = None  # a row's prompt, as a chat or as plain text
    scores: Sequence[Sequence[str]] = ()  # each what it was measured on, how, and the score
    hub_name: str | None = None
    has_videos: bool = False

    @classmethod
    def saved_in(cls, folder: Path) -> "ModelCard | None":
        for manifest in (folder / checkpoints.MANIFEST, folder / final_model.MANIFEST):
            if listed_files(manifest) is not None and (facts := read_manifest(manifest).get("card")):
                return replace(cls(**{f.name: facts[f.name] for f in fields(cls) if f.name in facts}), hub_name=None)
        return None

    def write(self, folder: Path, location: str, title: str | None = None, tags: Sequence[str] = ()) -> None:
        """`location` is the folder by which the snippet loads the model."""
        source = (resources.files("open_r1.runs") / "model_card.md.jinja").read_text(encoding="utf-8")
        environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
        environment.filters |= {"text": lambda value: markdown_text(str(value)), "python": _as_python, "block": _block}
        template = Template(self.prompt.get("question_template"), self.prompt.get("system_prompt"))
        example = self.example or template.chat("Your question?", {"image": int(self.takes_images)})
        text = environment.from_string(source).render(
            card=self,
            header=yaml.safe_dump(self._header(tags), sort_keys=False, allow_unicode=True),
            title=title or Path(location).resolve().name,
            location=self.hub_name or location,
            base_model=_without_folders(self.base_model),
            teacher=self.teacher and _without_folders(self.teacher),
            data=list(map(_without_folders, self.data)),
            template=template,
            asked=example if isinstance(example, str) else "\n".join(texts(example)),
            messages=None if isinstance(example, str) else self._messages(example),
            has_image=not isinstance(example, str) and any(map(_has_image, example)),
            scores=(_SCORES_HEADER + "".join(map(_score_line, self.scores)) if self.scores else _NO_SCORES)
            + _END_OF_SCORES,
        )
        write_text(folder / _FILE, text)

    def _header(self, tags: Sequence[str]) -> dict[str, Any]:
        """The Hub refuses a card whose base model or dataset is not one of its names."""
        header: dict[str, Any] = {"library_name": "peft" if self.adapter == "adapter" else "transformers"}
        if not self.is_reward_model:
            header["pipeline_tag"] = "image-text-to-text" if self.takes_images else "text-generation"
        if _is_hub_name(self.base_model):
            header["base_model"] = self.base_model
        if datasets := list(filter(_is_hub_name, self.data)):
            header["datasets"] = datasets
        return header | {"tags": list(dict.fromkeys(["generated_from_trainer", "open-r1", *tags]))}

    def _messages(self, chat: Sequence[Record]) -> list[str]:
        """Each message as Python, in which `image` is a variable."""

        def content(message: Record) -> str:
            if not self.takes_images:
                return _as_python("".join(texts([dict(message)])))
            parts = as_parts(message["content"])
            shown = ('{"type": "image", "image": image}' if p["type"] == "image" else _as_python(p) for p in parts)
            return f"[{', '.join(shown)}]"

        return [f'{{"role": {_as_python(message["role"])}, "content": {content(message)}}}' for message in chat]


def add_score(folder: Path, results: Record) -> None:
    """Add an evaluation to the card in the scored model's folder. It replaces one of the same data, asked alike."""
    file = folder / _FILE
    text = file.read_text(encoding="utf-8", errors="surrogateescape") if file.is_file() else ""
    before, mark, after = text.rpartition(_END_OF_SCORES)
    if not (mark and results["total"]):
        return
    low, high = results["interval"]
    measured = [f"{data_in_words(results)}, {results['total']:,} rows", f"{asked_in_words(results)}; greedy"]
    line = _score_line([*measured, f"accuracy {results['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%})"])
    key = _score_line(measured).removesuffix("\n")
    kept = [own for own in before.splitlines(keepends=True) if not own.startswith(key)]
    try:
        write_text(file, "".join(_SCORES_HEADER if own == _NO_SCORES else own for own in kept) + line + mark + after)
    except OSError as error:  # such as a colleague's folder
        logger.warning(f"The score is not added to {file}: {error.strerror}.")
    else:
        logger.info(f"Added the score to the model's card, {file}.")


def _score_line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(markdown_text, cells))} |\n"


def _has_image(message: Record) -> bool:
    return any(part["type"] == "image" for part in as_parts(message["content"]))


def _is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not Path(name).exists()


def _without_folders(name: str) -> str:
    """A card is handed on, and a path means nothing elsewhere."""
    return "/".join(Path(name).parts[1:][-2:]) if Path(name).is_absolute() else name


def _as_python(value: Any) -> str:
    """A literal that cannot end the code block around it."""
    return repr(value).replace("```", "`\\x60`")


def _block(text: str) -> str:
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{fence}text\n{text}\n{fence}"
