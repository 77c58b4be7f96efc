"""From one row of a source, in whichever layout, to an `Example`."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from open_r1.data import choices, media, segments
from open_r1.data.accounting import ColumnUse, column_use
from open_r1.data.chats import Template, chat_or_text, split_reply, texts, tidy_chat, with_texts, without_marks
from open_r1.data.columns import DIALOGUE_COLUMNS, SOLUTION_COLUMNS, Cells, ColumnNames, unpacked
from open_r1.data.conventions import Conventions, is_worked, question_cell, solution_cell, worked_solution
from open_r1.data.example import Chat, Example, Place
from open_r1.data.images import ImageSource, image_sources
from open_r1.data.layouts import Role, names_of
from open_r1.data.limits import refuse_long_text
from open_r1.data.option_lists import option_lines
from open_r1.data.passages import is_sentence, read_passages, with_passages
from open_r1.data.replies import Replies
from open_r1.data.sources import Source
from open_r1.data.tasks import NO_TASK, Task, task_name
from open_r1.data.traces import read_trace, split_dialogue
from open_r1.data.turns import Turn
from open_r1.data.videos import VideoSource, video_sources, whole_video
from open_r1.data.yes_no import as_word
from open_r1.grading.grounding import xywh_as_corners
from open_r1.grading.solutions import as_text
from open_r1.utils.errors import UsageError

_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_LIKE_OPTIONS = re.compile("option|choice|candidate|alternative|distractor", re.I)


class _Media(NamedTuple):
    images: tuple[ImageSource, ...]
    numbers: Sequence[int]  # by which marks name the images
    videos: tuple[VideoSource, ...]
    counts: dict[str, int]
    columns: set[str]  # that hold them, or could
    read: list[str]  # the columns that do


class RowReader:
    def __init__(
        self,
        source: Source,
        template: Template | None,
        needs_solution: bool,
        replies: Replies | None,
        tasks: Mapping[str, Task],
    ) -> None:
        self._source = source
        self._names = source.columns
        self._conventions = Conventions(source)
        self._first_index = self._conventions.first_index  # now, so that a refusal is the source's and not each row's
        self._template = template
        self.think_tag = "think"
        self.hidden: Collection[str] = ()  # columns that only a teacher sees
        self._needs_solution = needs_solution
        self._replies = replies
        self.tasks = {
            name: source.settings.over(source.tasks.get(name, NO_TASK).over(tasks.get(name, NO_TASK)))
            for name in [*tasks, *source.tasks]
        }
        self.settings = [source.settings, *self.tasks.values()]

    def read(self, place: Place) -> Example:
        cells, names = Cells(self._source.rows[place.source_row]), self._names
        task = self._task_of(cells)
        settings = self.tasks.get(task or "", self._source.settings)
        given_template = settings.template(self._template)
        template = replace(given_template or Template(), think_tag=self.think_tag)

        asked_in, asked = _prompt_cell(cells, names, self._replies)
        if asked_in is None:
            raise UsageError("its question is empty")
        _refuse_half_characters(asked, "question")
        asked, later = self._without_later_turns(cells, asked_in, asked)
        is_chat = isinstance(asked, list | dict)
        chat, inline = tidy_chat(asked) if is_chat else ([{"role": "user", "content": str(asked)}], {})
        objects_in, objects = cells.first(names_of(Role.OBJECTS))
        written, last_turn = texts(chat), None
        chat = with_texts(chat, media.with_objects(written, objects))
        shown = [asked_in, objects_in] if objects_in and texts(chat) != written else [asked_in]
        is_ready = is_chat and not _is_dialogue(asked_in, asked)
        if is_chat and not is_ready:
            chat, last_turn = split_reply(chat)
        untagged, tagged_images = media.without_img_tags(texts(chat))
        refuse_long_text(untagged, "question")
        found = self._media(cells, inline, tagged_images)
        trace, found = self._trace(later, found, holds_images=bool(inline.get("image") or tagged_images), cells=cells)
        last_turn = trace[-1].text.strip() if trace else last_turn
        is_prompt = asked_in in names_of(Role.PROMPT)
        is_raw = is_prompt and not (is_chat or trace or given_template or any(found.counts.values()))

        last_turn = xywh_as_corners(last_turn) if names.box_format == "xywh" else last_turn
        solved_in, solution = self._solution(cells, settings, last_turn)
        are_numbered = self._conventions.has_numbered_options
        options, option_columns = ([], []) if is_raw else choices.read_options(cells, names, solution, are_numbered)
        _refuse_half_characters(options, "options")
        refuse_long_text(options, "list of options")
        if options and solution is not None:
            solution = choices.chosen_option(solution, options, self._first_index)

        chat = with_texts(chat, untagged)
        option_texts = choices.option_texts(options, chat)
        lines = "" if not options or choices.is_shown(options, "\n".join(untagged)) else option_lines(options)
        if not option_texts and as_word(solution):
            instructions = f"{template.text} {template.system_prompt} {cells.first(names.system)[1]} {untagged[:-1]}"
            solution = self._conventions.in_words(solution, "".join(untagged[-1:]), instructions)
        videos, segment_columns = segments.cut(found.videos, cells, names, "\n".join(untagged), solution)
        passages = self._passages(cells, template, solution, option_texts, is_whole=is_prompt or is_ready)
        chat = with_passages(chat, list(passages.values()))
        chat, lines, images = _with_images_placed(chat, lines, found, template)
        with_options = _with_lines(chat, lines)
        question = "\n".join(texts([turn for turn in with_options if turn["role"] == "user"]))
        if not without_marks("".join(texts(with_options)), found.counts):
            raise UsageError("its question is empty")
        fields, notes = self._fields(cells, template, lines)
        chat = chat if "options" in fields else with_options
        system = self._system_message(cells, chat, template, is_raw)
        opening = [{"role": "system", "content": text} for text in system.values()]
        prompt = question if is_raw else template.ask([*opening, *chat], found.counts, is_ready, fields)
        as_asked = {"prompt" if is_ready else "messages": chat} if is_chat else {"problem": chat[0]["content"]}

        shown += [*found.read, *option_columns, *segment_columns, *passages, *system, *fields.keys() - {"options"}]
        use = self._column_use(cells, shown, solved_in, asked_in if last_turn is not None else None)
        notes += self._unshown(cells, use.shown, question)

        reward_columns = {"solution": solution}  # as rewards ask for them
        reward_columns |= {"task": task} if str(cells.row.get("task")) != task else {}
        return Example(
            place,
            without_marks(question, found.counts),
            solution,
            prompt,
            images,
            {**cells.row, **{name: value for name, value in reward_columns.items() if value is not None}},
            (str(last_turn),) if trace else self._read_replies(cells, last_turn, solution, is_raw),
            videos,
            task,
            settings,
            asked=as_asked | ({"system": opening[0]["content"]} if opening else {}),
            fields=fields,
            media_columns=found.columns,
            notes=(*notes, *self._unread(cells, found, option_columns, question)),
            earlier_turns=tuple(trace[:-1]),
            options=option_texts,
            column_use=use,
        )

    def _solution(self, cells: Cells, settings: Task, last_turn: str | None) -> tuple[str | None, Any]:
        """Return the solution's column and its value. A dialogue's last reply stands in for one, with no column."""
        name, cell = solution_cell(cells, self._names)
        solution = self._conventions.with_decimal_point(cell)
        if self._names.box_format == "xywh":
            solution = xywh_as_corners(solution)
        solution = last_turn if solution is None else solution
        if solution is None and self._needs_solution and not settings.reward_funcs:
            raise UsageError("its solution is empty")
        refuse_long_text([as_text(solution)], "solution")
        return name, solution

    def _passages(
        self, cells: Cells, template: Template, solution: Any, options: Sequence[str], is_whole: bool
    ) -> dict[str, str]:
        """Return the passages that the template does not place. A whole prompt takes none, unless a flag names it."""
        is_chosen = self._names.passage_column is not None
        if is_whole and not is_chosen:
            return {}
        left_out = {*map(str.lower, template.field_names), *(() if is_chosen else self.hidden)}
        passages = read_passages(cells, self._names, left_out, solution, options)
        for name, text in passages.items():
            _refuse_half_characters(text, name)
            refuse_long_text([text], name)
        return passages

    def _system_message(self, cells: Cells, chat: Chat, template: Template, is_raw: bool) -> dict[str, str]:
        """Return the system message under its column's name, or nothing. A chat's own comes first."""
        name, cell = cells.first(self._names.system)
        if name is None or (is_raw and not self._names.system_column):
            return {}
        if is_raw:
            raise UsageError(f"its prompt is plain text, which has no place for its {name}. Give a --question_template")
        is_message = self._names.system_column or is_sentence(cell) or self._conventions.has_system_messages
        if not is_message or chat[0]["role"] == "system":
            return {}
        if template.system_prompt is not None:
            raise UsageError(
                f"it has a system message in {name}. Leave out --system_prompt, or add --system_column none"
            )
        _refuse_half_characters(cell, name)
        refuse_long_text([as_text(cell)], name)
        return {name: as_text(cell)}

    def _column_use(self, cells: Cells, shown: list[str], solved_in: str | None, dialogue: str | None) -> ColumnUse:
        """`dialogue` is the question's column, if that ends on a reply."""
        graded = [solved_in or dialogue]
        if self._replies is not None:
            shown = [*shown, *self._replies.sides] if self._replies.dialogue(cells) else shown
            graded = [*cells.filled(self._replies.columns)]
            if {"completion", "chosen"}.isdisjoint(graded):
                is_in_dialogue = dialogue and not self._names.solution_column
                graded.append(dialogue if is_in_dialogue else cells.first(self._names.solution)[0])
        return column_use(tuple(cells.row), tuple(shown), tuple(filter(None, graded)))

    def _unshown(self, cells: Cells, shown: Sequence[str], question: str) -> list[str]:
        """Return a note on each column that has a passage's name and is left out, though no flag says so."""
        if self._names.passage_column:
            return []
        known = {*(column.strip().lower() for column in shown), *self.hidden, self._names.solution_column}
        return [
            f"the column {name} is not shown to the model. --passage_column {name} shows it"
            for name, cell in cells.filled([name for name in names_of(Role.PASSAGE) if name not in known]).items()
            if str(cell).strip() not in question and str(cell) not in ("nan", "[]")
        ]

    def _without_later_turns(self, cells: Cells, asked_in: str, asked: Any) -> tuple[Any, list[Any]]:
        """The prompt, and the messages from its first reply on, if they are several and all replies are trained on."""
        if self._replies is None or not self._replies.every_turn:
            return asked, []
        completion = chat_or_text(cells.get("completion"))
        if isinstance(completion, list) and len(completion) > 1:
            return asked, completion
        if completion is None and isinstance(asked, list) and asked and _is_dialogue(asked_in, asked):
            prompt, later = split_dialogue(asked)
            return (prompt, later) if prompt and len(later) > 1 else (asked, [])
        return asked, []

    def _trace(self, later: list[Any], found: _Media, holds_images: bool, cells: Cells) -> tuple[list[Turn], _Media]:
        """The later turns, and the media that they leave to the prompt."""
        if not later:
            return [], found
        _refuse_half_characters(later, "reply")
        listed = self._media(cells, {}, []).images if holds_images else found.images
        trace, taken = read_trace(later, listed, self._source.image_folder)
        refuse_long_text([turn.text for turn in trace], "reply")
        if holds_images or not taken:
            return trace, found
        images = found.images[:-taken]
        numbers = [0] if len(images) == 1 else found.numbers[:-taken]
        return trace, found._replace(images=images, numbers=numbers, counts=found.counts | {"image": len(images)})

    def task_at(self, source_row: int) -> tuple[str | None, Task]:
        """A row's task and its settings, without reading the rest of it."""
        task = self._task_of(Cells(self._source.rows[source_row]))
        return task, self.tasks.get(task or "", self._source.settings)

    def _task_of(self, cells: Cells) -> str | None:
        name = self._source.task or cells.first(self._names.task)[1]
        return task_name(name) or (None if self._source.settings == NO_TASK else Path(self._source.name).stem)

    def _media(self, cells: Cells, inline: Mapping[str, list[Any]], tagged_images: list[str]) -> _Media:
        names, folder = self._names, self._source.image_folder
        image_cells, video_cells = media.media_cells(cells, names)
        if tagged_images and inline.get("image"):
            raise UsageError("it has images both in <img> marks and in parts. Use one of the two")
        # Some datasets list a chat's own images in a column as well.
        held = inline.get("image") or tagged_images
        in_columns = [unpacked(self._conventions.image_named(cell, cells)) for cell in image_cells.values()]
        images = image_sources(held or in_columns, folder)
        videos = video_sources(inline.get("video") or unpacked(next(iter(video_cells.values()), None)), folder)
        if names.version == 1:
            videos = tuple(map(whole_video, videos))
        counts = {"image": len(images)}
        if "video" in inline or videos or cells.has(names.videos):  # elsewhere, <video> is text
            counts["video"] = len(videos)
        if not images and not videos:
            cells.refuse_unrecognised_media(names)
        numbered = {column: number for number, column in media.numbered_columns(cells, names)}
        if not held and len(image_cells) == len(images) and image_cells.keys() <= numbered.keys():
            numbers = [numbered[column] for column in image_cells]
        else:  # 0 stands for an only image, which needs no number
            numbers = [0] if len(images) == 1 else list(range(1, len(images) + 1))
        columns = {name.strip().lower() for name in (*image_cells, *video_cells, *names.images, *names.videos)}
        return _Media(images, numbers, videos, counts, columns, [*image_cells, *video_cells])

    def _fields(self, cells: Cells, template: Template, option_text: str) -> tuple[dict[str, str], list[str]]:
        """What the template's `{name}`s stand for, and a note on each that stays text."""
        fields, notes = {}, []
        for name in template.field_names:
            is_known = cells.has([name]) or name.lower() in self._conventions.columns
            if name.lower() in (*SOLUTION_COLUMNS, (self._names.solution_column or "").lower()):
                notes += [f"{{{name}}} in the template stays text, since it would give the answer away"] * is_known
            elif name == "options":
                fields[name] = option_text
            elif is_known:
                fields[name] = as_text(cells.filled([name]).get(name, ""))
                _refuse_half_characters(fields[name], name)
                refuse_long_text([fields[name]], name)
            else:
                notes.append(f"{{{name}}} in the template stays text, since the data has no such column")
        return fields, notes

    def _unread(self, cells: Cells, found: _Media, option_columns: Sequence[str], question: str) -> list[str]:
        notes = [
            f"the column {column} holds an image or a video that the model does not see. See --image_column"
            for column in cells.unread_media(found.columns | self._names.known)
            if "none" not in (self._names.image_column, self._names.video_column)
        ]
        if self._replies and cells.filled(["tools"]):
            notes.append("the column tools is not shown to the model. --tools describes functions in each prompt")
        read = {column.lower() for column in option_columns}
        for column, cell in cells.row.items() if self._names.options else ():
            items: Any = unpacked(cell) if _LIKE_OPTIONS.search(column) and column.lower() not in read else None
            are_options = isinstance(items, list | dict) and len(items) > 1
            is_one_option = isinstance(items, str) and re.search(r"[_ ](?:\d|[a-z])$|\d$", column, re.I)
            if (are_options or is_one_option) and not all(
                str(item) in question for item in (items if are_options else [items])
            ):
                notes.append(
                    f"the column {column} looks like options that the model does not see. See --options_column"
                )
        if not option_columns and self._names.options and cells.row.keys() >= {"A", "B"} and cells.filled(["A"]):
            notes.append("the columns A and B are not shown as options, since the solution is none of them")
        numbered = choices.number_columns(cells, self._names) if not option_columns else {}
        if any(re.search(r"[^\W\d]{2}", str(cell)) for cell in cells.filled(list(numbered.values())).values()):
            notes.append(f"the columns {', '.join(numbered.values())} are not shown as options. See --solution_column")
        return notes

    def _read_replies(self, cells: Cells, last_turn: str | None, solution: Any, is_raw: bool) -> tuple[str, ...]:
        if self._replies is None:
            return ()
        if is_worked(cells, self._names):  # a worked solution is the better one to imitate
            solution = worked_solution(cells, self._names)[1]
        # A column that the user chose wins over the dialogue.
        replies = self._replies.read(cells, None if self._names.solution_column else last_turn, solution)
        _refuse_half_characters(replies, "reply")
        refuse_long_text([max(replies, key=len, default="")], "reply")
        # A raw prompt's reply brings its own leading space.
        return replies if is_raw else tuple(reply.strip() for reply in replies)


def _prompt_cell(cells: Cells, names: ColumnNames, replies: Replies | None) -> tuple[str | None, Any]:
    """The column that a row's prompt is made from, and its text or chat."""
    asked_in, asked = question_cell(cells, names)
    earlier = replies.dialogue(cells) if replies else []
    turns = 0 if asked_in is None else len(asked) if isinstance(asked, list) else 1
    if len(earlier) > turns:  # beside whole dialogues, the question may be only one of their turns
        return "prompt", earlier
    return asked_in, asked


def _is_dialogue(column: str, chat: Any) -> bool:
    """Whether a chat is a dialogue.

    If not, it is a ready prompt, which takes no template by default and holds no reply.
    """
    if column in names_of(Role.CHAT) and isinstance(chat, list) and isinstance(chat[-1], Mapping):
        return chat[-1].get("role") == "assistant" or "from" in chat[-1]
    return column in DIALOGUE_COLUMNS or "from" in chat[0]


def _with_images_placed(
    chat: Chat, option_text: str, found: _Media, template: Template
) -> tuple[Chat, str, tuple[ImageSource, ...]]:
    """The chat and the options with `<image>` at each numbered mark, and the images in that order."""
    asking = [turn for turn in chat if turn["role"] != "system"]
    at = 0 if re.search(r"\{options\}.*\{[qQ]uestion\}", template.text, re.S) else len(texts(asking))
    pieces = texts(asking)
    pieces.insert(at, option_text)
    pieces, order = media.at_numbered_marks(pieces, found.numbers, is_one_picture=found.numbers == [0])
    option_text, marked = pieces.pop(at), iter(with_texts(asking, pieces))
    chat = [turn if turn["role"] == "system" else next(marked) for turn in chat]
    return chat, option_text, tuple(found.images[place] for place in order)


def _with_lines(chat: Chat, lines: str) -> Chat:
    """The chat with those lines under its last question."""
    asking = [place for place, turn in enumerate(chat) if turn["role"] == "user"]
    if not (lines and asking):
        return chat
    last, content = asking[-1], chat[asking[-1]]["content"]
    longer = (
        f"{content.rstrip()}\n{lines}"
        if isinstance(content, str)
        else [*content, {"type": "text", "text": f"\n{lines}"}]
    )
    return [*chat[:last], chat[last] | {"content": longer}, *chat[last + 1 :]]


def _refuse_half_characters(value: Any, what: str) -> None:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if _HALF_A_CHARACTER.search(text):
        raise UsageError(f"its {what} holds half of a character, such as an emoji that was cut in two")
