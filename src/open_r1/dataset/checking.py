"""One pass over the data before any weights load, which sets bad rows aside. `open-r1 check` makes the same one."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from open_r1.data.accounting import account, account_lines
from open_r1.data.example import BadRow, Example, Problem
from open_r1.data.examples import Examples
from open_r1.data.images import image_size, load_image
from open_r1.data.options import PromptFlags
from open_r1.data.recorded import row_digest
from open_r1.data.replies import ANSWER
from open_r1.data.tasks import Task
from open_r1.data.videos import VideoSettings
from open_r1.dataset.rehearsal import choose_cases, rehearse
from open_r1.dataset.source_checks import SourceFindings, blind_sources, sized_boxes
from open_r1.rewards.lookup import solution_check
from open_r1.rewards.tasks import TaskRewards
from open_r1.utils.errors import UsageError
from open_r1.utils.processes import ONE_PROCESS, Processes

if TYPE_CHECKING:  # without a model, no torch is needed
    from open_r1.modeling.encoding import PromptEncoder

logger = logging.getLogger(__name__)

_ROWS_NAMED = 5

Kind = tuple[str, str | None, Task]  # of row: its source, its task and that task's settings


@dataclass(frozen=True)
class RowChecker:
    """Checks that rows can be read, graded and fitted into the model's context."""

    encoder: "PromptEncoder | None" = None
    max_prompt_length: int | None = None
    solution_flaw: Callable[[Any], str | None] | None = None
    max_bad_rows: float = PromptFlags.max_bad_rows
    decodes_images: bool = False  # otherwise only their headers and endings are read
    measures_prompts: bool = False
    max_length: int | None = None  # of a prompt with its longest reply
    video: VideoSettings = field(default_factory=VideoSettings)
    rewards: TaskRewards | None = None  # which take the place of `solution_flaw`, and are rehearsed
    decoded_sizes: dict[int, list[tuple[int, int]]] | None = None  # by row; checkers that share it decode a row once
    digests_rows: bool = False
    trains: bool = False  # then any reward may pay a right answer, and not only the deciding one
    allows_unpaid: bool = False
    allows_missing_media: bool = False
    teacher_columns: Collection[str] = ()  # which the model must not be shown as passages

    def __post_init__(self) -> None:
        if not 0 <= self.max_bad_rows <= 1:
            raise UsageError(f"--max_bad_rows is a share from 0 to 1, not {self.max_bad_rows}.")
        for name, limit in self.limits.items():
            if limit < 1:
                raise UsageError(f"{name} is {limit}, and must be at least 1.")

    @property
    def limits(self) -> dict[str, int]:
        """The length limits that are set, by flag."""
        limits = {"--max_prompt_length": self.max_prompt_length, "--max_length": self.max_length}
        return {name: limit for name, limit in limits.items() if limit is not None}

    def check(self, examples: Examples, processes: Processes = ONE_PROCESS) -> "CheckedRows":
        """Sort every row into usable or not. Each process reads a share of them."""
        if self.encoder is not None:
            examples = examples.with_think_tag(self.encoder.habits.think_tag)
        examples = examples.hiding(self.teacher_columns)
        mine, has_digest = _Findings(), self.digests_rows and not examples.is_transformed
        rows = processes.share(examples.rows)
        for row in tqdm(rows, desc="Checking rows", unit="row", delay=3, leave=False, disable=processes.rank > 0):
            try:
                example = examples[row]
                mine.digest += row_digest(example) if has_digest else 0
                mine.by_source[examples.source_index(row)].note(example, self._rewards_of(example.settings))
                self._inspect(example, mine)
            except BadRow as bad:
                mine.problems.append(bad.problem)
        shares = processes.gather(mine)
        if count := sum(share.rows_with_earlier_replies for share in shares):
            advice = " --assistant_only_loss trains on them all." if examples.replies is ANSWER else ""
            logger.warning(
                f"{count} rows hold several replies. The last is trained on, and the others are its prompt.{advice}"
            )
        by_kind: dict[Kind, list[int]] = defaultdict(list)
        for kind, kind_rows in (item for share in shares for item in share.by_kind.items()):
            by_kind[kind] += kind_rows
        notes = sum((share.notes for share in shares), Counter())
        declared = {name for name in examples.task_names if all(name != task for _, task, _ in by_kind)}
        cases = []
        if self.rewards is not None and processes.rank == 0:
            cases = choose_cases(examples, list(by_kind.values()), self.encoder, self.rewards)
        rehearsal = rehearse(cases, self.trains)
        by_source: dict[int, SourceFindings] = defaultdict(SourceFindings)
        for index, found in sorted((item for share in shares for item in share.by_source.items()), key=itemgetter(0)):
            by_source[index].add(found)
        boxes, blind = list(sized_boxes(examples, by_source)), self._blind_sources(examples, by_source)
        return CheckedRows(
            examples,
            self,
            usable=sorted(row for share in shares for row in share.usable),
            problems=sorted((p for share in shares for p in share.problems), key=lambda problem: problem.place.row),
            prompt_lengths=sorted(length for share in shares for length in share.prompt_lengths),
            tower_calls={count for share in shares for count in share.tower_calls},
            most_images=max(share.max_images for share in shares),
            most_videos=max(share.max_videos for share in shares),
            longest_prompt=max(share.longest_prompt for share in shares),
            column_names=list({name: None for share in shares for name in share.column_names}),
            tasks={task: settings for _, task, settings in by_kind if task is not None},
            digest=f"{sum(share.digest for share in shares) % 2**64:016x}" if has_digest else None,
            warnings=[
                *(f"In {count} rows of {examples.name}, {note}." for note, count in notes.items()),
                *(f"No row of {examples.name} has the task {name}." for name in sorted(declared)),
                *(reason for reason, is_refused in boxes + blind if not is_refused),
                *rehearsal.warnings,
            ],
            unpaid=None if self.allows_unpaid else processes.gather(rehearsal.unpaid)[0],
            sized_boxes=next((reason for reason, is_refused in boxes if is_refused), None),
            missing_media=next((reason for reason, is_refused in blind if is_refused), None),
            columns=self._account(examples, by_source),
        )

    def _rewards_of(self, task: Task) -> Sequence[Any]:
        return self.rewards.of(task) if self.rewards else ()

    def _blind_sources(self, examples: Examples, by_source: dict[int, SourceFindings]) -> list[tuple[str, bool]]:
        if self.allows_missing_media or not (self.encoder is None or self.encoder.takes_images):
            return []
        # Tools and environments may bring the images, and `generate` neither trains nor scores.
        has_tools = self.encoder is not None and self.encoder.tools is not None and examples.replies is None
        refuses = not has_tools and bool(self.trains or self.rewards or examples.replies)
        return list(blind_sources(examples, by_source, refuses))

    def _account(self, examples: Examples, by_source: dict[int, SourceFindings]) -> list[dict[str, list[str]]]:
        uses = defaultdict(list)
        for index, found in by_source.items():
            for use, task in found.uses:
                uses[examples.sources[index].name].append(use.graded_by(self._rewards_of(task)))
        return account(uses)

    def usable_rows(self, examples: Examples, processes: Processes = ONE_PROCESS) -> "CheckedRows":
        """`check`, then report the bad rows, or refuse the data if they are too many."""
        rows = self.check(examples, processes)
        if refusal := rows.refusal():
            raise UsageError(refusal)
        if self.rewards and not self.trains:  # a training run says it in its summary
            for line in account_lines(rows.columns):
                logger.info(f"Columns {line}")
        for warning in rows.warnings:
            logger.warning(warning)
        if rows.bad:
            logger.warning(f"Skipping {len(rows.bad)} of {len(examples)} rows. {_listed(rows.bad)}")
        if rows.too_long:
            needed = max(problem.prompt_tokens or 0 for problem in rows.too_long)
            has_videos = any(examples[problem.place.row].videos for problem in rows.too_long[:_ROWS_NAMED])
            bounds = "--max_pixels or --max_frames" if has_videos else "--max_pixels"
            context = self.encoder and self.encoder.context_length
            remedy = (
                "shorten them" if context and needed >= context else f"raise {' and '.join(self.limits)} to {needed}"
            )
            logger.warning(
                f"Skipping {len(rows.too_long)} of {len(examples)} rows for their length. {_listed(rows.too_long)}\n"
                f"To keep them all, {remedy} or lower {bounds}."
            )
        return rows

    def _image_sizes(self, example: Example) -> list[tuple[int, int]]:
        if not self.decodes_images:
            return [image_size(image) for image in example.images]
        known = {} if self.decoded_sizes is None else self.decoded_sizes
        if example.place.row not in known:
            known[example.place.row] = [load_image(image).size for image in example.images]
        return known[example.place.row]

    def _inspect(self, example: Example, findings: "_Findings") -> None:
        flaw_of = self.solution_flaw if self.rewards is None else solution_check(self.rewards.of(example.settings))
        has_unused_replies = (
            example.replies
            and not isinstance(example.prompt, str)
            and any(turn["role"] == "assistant" for turn in example.prompt)
        )
        example = with_earlier_turns(example, self.encoder)
        with example.place.named_in_errors():
            if flaw_of and example.solution is None:
                raise UsageError("its solution is empty")
            if flaw_of and (flaw := flaw_of(example.solution)):
                raise UsageError(f"its solution {example.solution!r:.60} cannot be graded: {flaw}")
            sizes = self._image_sizes(example)
            videos = [self.video.shape(video) for video in example.videos]
            if self.encoder is not None:
                self.encoder.check(example.prompt, sizes, videos)
                if self.measures_prompts or self.limits:
                    findings.prompt_lengths.append(self.encoder.length(example.prompt, sizes, videos))
        limit = self.max_prompt_length
        if limit is not None and (length := findings.prompt_lengths[-1]) > limit:
            reason = f"its prompt needs {length} tokens, more than --max_prompt_length {limit}"
            raise BadRow(Problem(example.place, reason, length))
        if self.max_length is not None and self.encoder is not None:
            replies = (self.encoder.encode_reply(example.prompt, reply) for reply in example.replies)
            if (length := findings.prompt_lengths[-1] + max(map(len, replies), default=0)) > self.max_length:
                reason = f"it needs {length} tokens with its reply, more than --max_length {self.max_length}"
                raise BadRow(Problem(example.place, reason, length))
        if self.encoder is not None:
            measured = findings.prompt_lengths[-1] if self.measures_prompts or self.limits else None
            _refuse_beyond_context(example, self.encoder, sizes, videos, measured)
        if self.decodes_images:  # last: a video that is too long is not decoded
            with example.place.named_in_errors():
                for video in example.videos:
                    self.video.load(video, lambda size: (1, 1))
        findings.rows_with_earlier_replies += bool(has_unused_replies)
        findings.usable.append(example.place.row)
        findings.by_kind[example.place.source, example.task, example.settings].append(example.place.row)
        findings.notes.update(example.notes)
        findings.tower_calls.add(bool(sizes) + bool(videos))
        findings.longest_prompt = max([findings.longest_prompt, *findings.prompt_lengths[-1:]])
        findings.max_videos = max(findings.max_videos, len(videos))
        findings.max_images = max(findings.max_images, len(sizes))
        findings.column_names |= dict.fromkeys(example.columns)


def with_earlier_turns(example: Example, encoder: "PromptEncoder | None") -> Example:
    """Move a trace's earlier turns into its prompt, so that it can be measured as one."""
    if not example.earlier_turns or isinstance(example.prompt, str):
        return example
    images = tuple(image for turn in example.earlier_turns for image in turn.images)
    later = encoder.tools.messages(example.earlier_turns) if encoder and encoder.tools else []
    return replace(example, prompt=[*example.prompt, *later], images=example.images + images)


def _refuse_beyond_context(
    example: Example, encoder: "PromptEncoder", sizes: Any, videos: Any, measured: int | None
) -> None:
    """Raise `BadRow` unless the row fits the model's context. `measured` is its prompt's length, if known."""
    reply = max(example.replies, key=len, default="")
    if (reply or not measured) and encoder.surely_fits(example.prompt, sizes, videos, reply):
        return
    with example.place.named_in_errors():
        replies = [len(encoder.encode_reply(example.prompt, reply)) for reply in example.replies]
        length = (measured or encoder.length(example.prompt, sizes, videos)) + max(replies, default=0)
    if length + (not replies) > (encoder.context_length or length + 1):  # a completion needs room for one token
        needs = f"it needs {length} tokens with its reply" if replies else f"its prompt needs {length} tokens"
        raise BadRow(Problem(example.place, f"{needs}, and the model's context holds {encoder.context_length}", length))


@dataclass
class _Findings:
    by_source: dict[int, SourceFindings] = field(default_factory=lambda: defaultdict(SourceFindings))
    digest: int = 0
    usable: list[int] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    prompt_lengths: list[int] = field(default_factory=list)
    tower_calls: set[int] = field(default_factory=set)
    rows_with_earlier_replies: int = 0
    max_images: int = 0
    max_videos: int = 0
    longest_prompt: int = 0
    column_names: dict[str, None] = field(default_factory=dict)
    by_kind: dict[Kind, list[int]] = field(default_factory=lambda: defaultdict(list))
    notes: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class CheckedRows:
    """What `RowChecker` found in a dataset: its usable rows, its problems and its sizes."""

    examples: Examples
    checker: RowChecker
    usable: list[int]
    problems: list[Problem]  # training adds those that only decoding shows
    prompt_lengths: list[int]  # sorted, with those that are too long; empty unless they were measured
    tower_calls: set[int]  # that a model's own forward makes for a row: one for its images, and one for its videos
    most_images: int  # in one row
    most_videos: int
    longest_prompt: int  # among the usable rows, if prompts were measured
    column_names: list[str]  # every column that any usable row has
    tasks: dict[str, Task] = field(default_factory=dict)  # of the usable rows
    warnings: list[str] = field(default_factory=list)  # of unread columns and, on rank 0, of rewards that do not fit
    digest: str | None = None  # of every row that could be read, if the checker takes one
    unpaid: str | None = None  # why right answers would not be paid, unless the checker allows that
    sized_boxes: str | None = None  # why a source's boxes are no corners
    missing_media: str | None = None  # why a source would leave the model blind
    columns: list[dict[str, list[str]]] = field(default_factory=list)  # what becomes of each source's

    @property
    def task_templates(self) -> dict[str, list[str | None]]:
        """The template and the system prompt of each task that has its own."""
        templates = {name: [task.question_template, task.system_prompt] for name, task in sorted(self.tasks.items())}
        return {name: texts for name, texts in templates.items() if texts != [None, None]}

    @property
    def too_long(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.prompt_tokens is not None]

    @property
    def bad(self) -> list[Problem]:
        """The problems other than length.

        Long rows are left out on request, so they say nothing about the data's health.
        """
        return [problem for problem in self.problems if problem.prompt_tokens is None]

    def refusal(self) -> str | None:
        """Why the data cannot be used, if that is so."""
        if self.sized_boxes:  # which is why its rows are bad
            return self.sized_boxes
        bad, total, allowed = self.bad, len(self.examples), self.checker.max_bad_rows
        if len(bad) > allowed * total or len(bad) == total:
            advice = "Mend them, or raise --max_bad_rows" if len(bad) < total else "Mend them"
            return (
                f"{len(bad)} of {total} rows are bad, and --max_bad_rows allows {allowed:.0%}. {advice}; "
                f"open-r1 check lists them all. {_listed(bad)}"
            )
        if not self.usable:
            limits = " or ".join(f"{name} {limit}" for name, limit in self.checker.limits.items())
            limits = limits or "the model's context"
            shortest = min(problem.prompt_tokens or 0 for problem in self.too_long)
            return f"Every row of {self.examples.name} is longer than {limits}. The shortest needs {shortest} tokens."
        # One source of a mix can be wholly broken, say by a wrong image folder, and yet be a small share.
        bad_by_source = Counter(problem.place.source for problem in bad)
        for source in self.examples.sources:
            rows = source.rows if source.selected is None else source.selected
            if allowed < 1 and 1 < bad_by_source[source.name] == len(rows):
                return (
                    f"Every row of {source.name} is bad. {_listed([p for p in bad if p.place.source == source.name])}"
                )
        if self.missing_media:
            return self.missing_media
        return self.unpaid and f"{self.unpaid} To go on all the same, add --allow_unpaid_answers."


def _listed(problems: Sequence[Problem]) -> str:
    lines = [f"\n  {problem}" for problem in problems[:_ROWS_NAMED]]
    return ("The first are:" if len(problems) > _ROWS_NAMED else "They are:") + "".join(lines)
