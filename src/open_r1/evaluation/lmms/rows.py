"""A task's rows as `Example`s. Its messages reach the model as they are, or inside a checkpoint's template."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from open_r1.data.chats import Chat, Template, as_parts, texts
from open_r1.data.example import Example, Place
from open_r1.data.examples import Examples
from open_r1.data.images import ImageSource, image_sources
from open_r1.data.recorded import is_plain
from open_r1.data.sources import Source
from open_r1.data.tasks import NO_TASK, Task
from open_r1.data.videos import VideoSource, video_sources
from open_r1.evaluation.lmms.tasks import cause_of
from open_r1.utils.errors import UsageError

_MEDIA_MARK = "\uffff"  # no character, so no text holds it; a task's own "<image>" stays text


@dataclass(frozen=True)
class TaskRows:
    """Some of a task's documents. Each is a row of its messages and its target."""

    documents: Any  # a `datasets.Dataset`
    ids: Sequence[int]
    messages_of: Callable[[Any], Any]
    target_of: Callable[[Any], Any] = lambda document: None

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> dict[str, Any]:
        try:
            document = self.documents[self.ids[index]]
            return {"messages": self.messages_of(document), "solution": self.target_of(document)}
        except (Exception, SystemExit) as error:  # some exit where a video is missing
            raise UsageError(f"the task cannot make its prompt ({cause_of(error)})") from error


class BenchmarkExamples(Examples):
    """The rows of tasks, by their names. No column is recognised here: the task has said what the model sees."""

    def __init__(self, tasks: Mapping[str, TaskRows], template: Template) -> None:
        if names := [name for name in template.field_names if name != "options"]:
            raise UsageError(f"The template names the column {names[0]}, which a benchmark lacks. Pass another.")
        super().__init__([Source(name, rows, Path()) for name, rows in tasks.items()], template)

    def _open_readers(self, *settings: Any) -> list[Any]:
        return [_Reader(source, self.template or Template()) for source in self.sources]


@dataclass
class _Reader:
    source: Source
    template: Template
    think_tag: str = "think"
    settings: Sequence[Task] = (NO_TASK,)

    def task_at(self, source_row: int) -> tuple[None, Task]:
        return None, NO_TASK

    def read(self, place: Place) -> Example:
        row = self.source.rows[place.source_row]
        chat: Chat = []
        images: list[ImageSource] = []
        videos: list[VideoSource] = []
        for message in row["messages"]:
            parts = as_parts(message["content"])
            for part in parts:
                if part["type"] == "image":
                    images += image_sources(part["url"], Path())
                elif part["type"] == "video":
                    videos += video_sources(_with_times(part), Path())
                elif part["type"] != "text":
                    raise UsageError(f"it holds {part['type']}, and the model takes text, images and videos")
            plain = [{key: part[key] for key in ("type", "text") if key in part} for part in parts]
            chat.append({"role": message["role"], "content": plain})
        question = "\n".join(texts([message for message in chat if message["role"] == "user"]))
        solution = row["solution"] if is_plain(row["solution"]) else None
        prompt = _in_template(chat, replace(self.template, think_tag=self.think_tag))
        return Example(place, question, solution, prompt, tuple(images), {"solution": solution}, videos=tuple(videos))


def _with_times(part: Mapping[str, Any]) -> Any:
    video = part["url"] if isinstance(part["url"], Mapping) else {"video": part["url"]}
    times = {"video_start": part.get("start_time"), "video_end": part.get("end_time")}
    return {"video": video.get("url"), **times, **video}


def _in_template(chat: Chat, template: Template) -> Chat:
    """Put the last question in the template, behind the images that lead it. A system prompt replaces the task's."""
    last = max(index for index, message in enumerate(chat) if message["role"] == "user")
    if template.text != "{question}":
        leading = list(itertools.takewhile(lambda part: part["type"] != "text", chat[last]["content"]))
        mark = functools.partial("{0}{1}{0}".format, _MEDIA_MARK)
        question = "".join(part.get("text", mark(part["type"])) for part in chat[last]["content"][len(leading) :])
        pieces = enumerate(template.around(question.strip(), {"options": ""}).split(_MEDIA_MARK))
        parts = [{"type": piece} if index % 2 else {"type": "text", "text": piece} for index, piece in pieces if piece]
        chat = [*chat[:last], chat[last] | {"content": leading + parts}, *chat[last + 1 :]]
    if template.system_prompt is None:
        return chat
    return [{"role": "system", "content": template.system_prompt}, *(m for m in chat if m["role"] != "system")]
