"""From one row of a source, in whichever layout, to an `Example`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from open_r1.data import choices
from open_r1.data.accounting import ColumnUse, column_use
from open_r1.data.chats import (
    Chat,
    Template,
    chat_or_text,
    split_reply,
    texts,
    tidy_chat,
    with_parts_added,
    with_texts,
    without_marks,
)
from open_r1.data.column_checks import unread_columns, unshown_passages
from open_r1.data.columns import DIALOGUE_COLUMNS, SOLUTION_COLUMNS, Cells, ColumnNames
from open_r1.data.conventions import Conventions, as_word, is_worked, question_cell, solution_cell, worked_solution
from open_r1.data.example import Example, Place
from open_r1.data.layouts import Role, names_of
from open_r1.data.limits import refuse_half_characters, refuse_long_text
from open_r1.data.media import RowMedia, cut_to_segment, find_media, with_images_placed, with_objects, without_img_tags
from open_r1.data.option_lists import option_lines
from open_r1.data.passages import is_sentence, read_passages, with_passages
from open_r1.data.replies import Replies, read_trace, split_dialogue
from open_r1.data.sources import Source
from open_r1.data.tasks import NO_TASK, Task, task_name
from open_r1.data.turns import Turn
from open_r1.grading.grounding import xywh_as_corners
from open_r1.grading.solutions import as_text
from open_r1.utils.errors import UsageError


class _Asked(NamedTuple):
    """A row's question as its cells have it, before options, passages and a template are added."""

    column: str  # empty for a level, which has no question
    chat: Chat
    media: RowMedia
    last_turn: str | None  # the reply that a dialogue or a trace ends on
    trace: list[Turn]
    shown: list[str]  # columns
    is_chat: bool
    is_ready: bool  # so that it gets no template by default


class RowReader:
    def __init__(
        self,
        source: Source,
        template: Template | None,
        needs_solution: bool,
        replies: Replies | None,
        tasks: Mapping[str, Task],
        needs_question: bool = True,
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
        self._has_levels = not needs_question and self._conventions.columns.isdisjoint(self._names.question)
        self.tasks = {
            name: source.settings.over(source.tasks.get(name, NO_TASK).over(tasks.get(name, NO_TASK)))
            for name in [*tasks, *source.tasks]
        }
        self.settings = [source.settings, *self.tasks.values()]

    def read(self, place: Place) -> Example:
        cells, names = Cells(self._source.rows[place.source_row]), self._names
        task, settings = self._task_of(cells)
        given_template = settings.template(self._template)
        template = replace(given_template or Template(), think_tag=self.think_tag)

        asked_in, chat, found, last_turn, trace, shown, is_chat, is_ready = self._asked(cells)
        is_level, is_prompt = not asked_in, asked_in in names_of(Role.PROMPT)
        is_raw = is_prompt and not (is_chat or trace or given_template or any(found.counts.values()))

        last_turn = xywh_as_corners(last_turn) if names.box_format == "xywh" else last_turn
        solved_in, solution = self._solution(cells, settings, last_turn)
        are_numbered = self._conventions.has_numbered_options
        options, option_columns = ([], []) if is_raw else choices.read_options(cells, names, solution, are_numbered)
        refuse_half_characters(options, "options")
        refuse_long_text(options, "list of options")
        if options and solution is not None:
            solution = choices.chosen_option(solution, options, self._first_index)

        untagged = texts(chat)
        option_texts = choices.option_texts(options, chat)
        lines = "" if not options or choices.is_shown(options, "\n".join(untagged)) else option_lines(options)
        if not option_texts and as_word(solution):
            instructions = f"{template.text} {template.system_prompt} {cells.first(names.system)[1]} {untagged[:-1]}"
            solution = self._conventions.in_words(solution, "".join(untagged[-1:]), instructions)
        videos, segment_columns = cut_to_segment(found.videos, cells, names, "\n".join(untagged), solution)
        passages = self._passages(cells, template, solution, option_texts, is_whole=is_prompt or is_ready)
        chat = with_passages(chat, list(passages.values()))
        chat, lines, images = with_images_placed(chat, lines, found, template)
        with_options = _with_lines(chat, lines)
        question = "\n".join(texts([turn for turn in with_options if turn["role"] == "user"]))
        if not is_level and not without_marks("".join(texts(with_options)), found.counts):
            raise UsageError("its question is empty")
        fields, notes = self._fields(cells, template, lines)
        chat = chat if "options" in fields else with_options
        system = self._system_message(cells, chat, template, is_raw)
        opening = [{"role": "system", "content": text} for text in system.values()]
        prompt = question if is_raw else template.ask([*opening, *chat], found.counts, is_ready, fields)
        as_asked = {"prompt" if is_ready else "messages": chat} if is_chat else {"problem": chat[0]["content"]}
        if trace and trace[0].role == "user":  # what `reset` showed
            assert not isinstance(prompt, str)
            prompt, images, trace = with_parts_added(prompt, trace[0].parts), (*images, *trace[0].images), trace[1:]

        shown += [*found.read, *option_columns, *segment_columns, *passages, *system, *fields.keys() - {"options"}]
        use = self._column_use(cells, shown, solved_in, asked_in if last_turn is not None else None)
        notes += unshown_passages(cells, names, [*use.shown, *self.hidden], question)
        notes += unread_columns(cells, names, found.columns, option_columns, question, self._replies is not None)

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
            notes=tuple(notes),
            earlier_turns=tuple(trace[:-1]),
            options=option_texts,
            column_use=use,
        )

    def _asked(self, cells: Cells) -> _Asked:
        asked_in, asked = _prompt_cell(cells, self._names, self._replies)
        if asked_in is None:
            if not (self._has_levels or self._opens_with_an_observation(cells)):
                raise UsageError("its question is empty")
            asked_in, asked = "", ""
        refuse_half_characters(asked, "question")
        asked, later = self._without_later_turns(cells, asked_in, asked)
        is_chat = isinstance(asked, list | dict)
        chat, inline = tidy_chat(asked) if is_chat else ([{"role": "user", "content": str(asked)}], {})
        objects_in, objects = cells.first(names_of(Role.OBJECTS))
        written, last_turn = texts(chat), None
        chat = with_texts(chat, with_objects(written, objects))
        shown = [asked_in, objects_in] if objects_in and texts(chat) != written else [asked_in]
        is_ready = is_chat and not _is_dialogue(asked_in, asked)
        if is_chat and not is_ready:
            chat, last_turn = split_reply(chat)
        untagged, tagged_images = without_img_tags(texts(chat))
        refuse_long_text(untagged, "question")
        found = find_media(cells, self._conventions, inline, tagged_images)
        trace, found = self._trace(later, found, holds_images=bool(inline.get("image") or tagged_images), cells=cells)
        last_turn = trace[-1].text.strip() if trace else last_turn
        chat = with_texts(chat, untagged)
        return _Asked(asked_in, chat, found, last_turn, trace, shown, is_chat, is_ready or not asked_in)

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
            refuse_half_characters(text, name)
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
        refuse_half_characters(cell, name)
        refuse_long_text([as_text(cell)], name)
        return {name: as_text(cell)}

    def _column_use(self, cells: Cells, shown: list[str], solved_in: str | None, dialogue: str | None) -> ColumnUse:
        """Record which columns are shown and graded. `dialogue` is the question's column, if that ends on a reply."""
        graded = [solved_in or dialogue]
        if self._replies is not None:
            shown = [*shown, *self._replies.sides] if self._replies.dialogue(cells) else shown
            graded = [*cells.filled(self._replies.columns)]
            if {"completion", "chosen"}.isdisjoint(graded):
                is_in_dialogue = dialogue and not self._names.solution_column
                graded.append(dialogue if is_in_dialogue else cells.first(self._names.solution)[0])
        return column_use(tuple(cells.row), tuple(filter(None, shown)), tuple(filter(None, graded)))

    def _opens_with_an_observation(self, cells: Cells) -> bool:
        """Whether the row is a trace whose first turn stands in for a question."""
        turns = chat_or_text(cells.get("completion")) if self._replies and self._replies.every_turn else None
        return (
            isinstance(turns, list)
            and len(turns) > 1
            and isinstance(turns[0], Mapping)
            and turns[0].get("role") == "user"
        )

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

    def _trace(
        self, later: list[Any], found: RowMedia, holds_images: bool, cells: Cells
    ) -> tuple[list[Turn], RowMedia]:
        """The later turns, and the media that they leave to the prompt."""
        if not later:
            return [], found
        refuse_half_characters(later, "reply")
        listed = find_media(cells, self._conventions, {}, []).images if holds_images else found.images
        trace, taken = read_trace(later, listed, self._source.image_folder)
        refuse_long_text([turn.text for turn in trace], "reply")
        if holds_images or not taken:
            return trace, found
        images = found.images[:-taken]
        numbers = [0] if len(images) == 1 else found.numbers[:-taken]
        return trace, found._replace(images=images, numbers=numbers, counts=found.counts | {"image": len(images)})

    def task_at(self, source_row: int) -> tuple[str | None, Task]:
        """A row's task and its settings, without reading the rest of it."""
        return self._task_of(Cells(self._source.rows[source_row]))

    def _task_of(self, cells: Cells) -> tuple[str | None, Task]:
        name = self._source.task or cells.first(self._names.task)[1]
        task = task_name(name) or (None if self._source.settings == NO_TASK else Path(self._source.name).stem)
        return task, self.tasks.get(task or "", self._source.settings)

    def _fields(self, cells: Cells, template: Template, option_text: str) -> tuple[dict[str, str], list[str]]:
        """What the template's `{name}`s stand for, and a note on each that stays text."""
        fields, notes = {}, []
        for name in template.field_names:
            is_known = cells.has([name]) or name.lower() in self._conventions.columns
            if name.lower() in (*SOLUTION_COLUMNS, (self._names.solution_column or "").lower()):
                if is_known:
                    notes.append(f"{{{name}}} in the template stays text, since it would give the answer away")
            elif name == "options":
                fields[name] = option_text
            elif is_known:
                fields[name] = as_text(cells.filled([name]).get(name, ""))
                refuse_half_characters(fields[name], name)
                refuse_long_text([fields[name]], name)
            else:
                notes.append(f"{{{name}}} in the template stays text, since the data has no such column")
        return fields, notes

    def _read_replies(self, cells: Cells, last_turn: str | None, solution: Any, is_raw: bool) -> tuple[str, ...]:
        if self._replies is None:
            return ()
        if is_worked(cells, self._names):  # a worked solution is the better one to imitate
            solution = worked_solution(cells, self._names)[1]
        # A column that the user chose wins over the dialogue.
        replies = self._replies.read(cells, None if self._names.solution_column else last_turn, solution)
        refuse_half_characters(replies, "reply")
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


def _with_lines(chat: Chat, lines: str) -> Chat:
    """The chat with those lines under its last question."""
    asking = [index for index, turn in enumerate(chat) if turn["role"] == "user"]
    if not (lines and asking):
        return chat
    last, content = asking[-1], chat[asking[-1]]["content"]
    longer = (
        f"{content.rstrip()}\n{lines}"
        if isinstance(content, str)
        else [*content, {"type": "text", "text": f"\n{lines}"}]
    )
    return [*chat[:last], chat[last] | {"content": longer}, *chat[last + 1 :]]
