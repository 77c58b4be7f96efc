"""`open-r1 sft-data`: rejection sampling. A run's correct rollouts become rows for `open-r1 sft`."""

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from open_r1.data.columns import SOLUTION_COLUMNS, Cells
from open_r1.data.example import Example
from open_r1.data.examples import Examples
from open_r1.data.images import image_size, load_image
from open_r1.data.turns import Turn, recorded_turns
from open_r1.data.videos import VideoSegment, VideoSettings, whole_video
from open_r1.evaluation.predictions import outcome_of
from open_r1.runs.folder import RunFolder
from open_r1.runs.reopening import MovedDataFlags, reopen_data
from open_r1.utils.errors import UsageError, suggestion
from open_r1.utils.files import Record, make_output_dir, read_mapping, read_whole_records, settings_of, write_records
from open_r1.utils.flags import REQUIRED, flag
from open_r1.utils.parser import parse

_PROMPT_FLAGS = ("question_template", "system_prompt", "chat_template_kwargs", "max_pixels", "min_pixels")
_VIDEO_DEFAULTS = asdict(VideoSettings())


class _Answer(NamedTuple):
    text: str  # of its last turn
    turns: list[Turn]

    @property
    def is_whole(self) -> bool:
        written = [turn for turn in self.turns if turn.role == "assistant"]
        return (
            bool(self.text) and all(turn.text.strip() for turn in written) and not (written and written[-1].tool_calls)
        )


@dataclass(kw_only=True)
class SFTDataFlags(MovedDataFlags):
    """Turn a run's correct rollouts into data for open-r1 sft."""

    run_dir: Path = flag(REQUIRED, "The --output_dir of a GRPO or PPO run, finished or not.", positional=True)
    output_dir: Path = flag(REQUIRED, "Where train.jsonl goes.")
    rewards: list[str] | None = flag(
        None, "Those of the run's rewards that a rollout must have earned. Default: accuracy, or a game that was won."
    )
    min_reward: float = flag(1.0, "The least that each of them must have paid.")
    max_per_row: int | None = flag(None, "Keep only this many answers to a question, the latest. Default: all.")
    first_option_number: str | None = flag(None, "0 or 1, as in training, for a run that did not record it.")


def main(argv: Sequence[str]) -> str:
    flags = parse(SFTDataFlags, argv, "sft-data")
    if flags.max_per_row is not None and flags.max_per_row < 1:
        raise UsageError(f"--max_per_row must be at least 1, not {flags.max_per_row}.")
    run, file = RunFolder(flags.run_dir), flags.output_dir / "train.jsonl"
    if not (run.run.is_file() and run.rollouts.is_file()):
        raise UsageError(f"{flags.run_dir} holds no rollouts. Name the --output_dir of a GRPO or PPO run.")
    if file.exists():
        raise UsageError(f"{file} already exists. Choose another --output_dir.")
    content = read_mapping(run.run)
    settings = settings_of(content, run.run)
    kept, counts = _select(run, flags, content["summary"]["sampling"]["eos_token_id"], settings)
    left_out = ", ".join(f"{count:,} {reason}" for reason, count in counts.items()) or "none"
    if not kept:
        raise UsageError(f"No rollout of {flags.run_dir} can be kept: {left_out}. See --rewards and --min_reward.")

    numbering = {"first_option_number": flags.first_option_number} if flags.first_option_number else {}
    examples = reopen_data(settings | numbering, flags.dataset_name, flags.image_folder)
    sampled = {record["row"]: record for record in read_whole_records(run.prompts)}
    rows = [_same_row(examples, sampled[row]) for row in sorted(kept)]
    make_output_dir(flags.output_dir)
    write_records(file, (record for row in rows for record in _records(row, kept[row.place.row], file.parent)))
    values = {name: settings[name] for name in _PROMPT_FLAGS if settings.get(name)}
    values |= {name: settings[name] for name, usual in _VIDEO_DEFAULTS.items() if settings.get(name, usual) != usual}
    if tasks := {row.task: row.settings.record() for row in rows if row.settings.template(None)}:
        values["tasks"] = {
            name: {key: task[key] for key in task.keys() & _PROMPT_FLAGS} for name, task in tasks.items()
        }
    has_turns = any(answer.turns for answers in kept.values() for answer in answers)
    given = ["--assistant_only_loss"] if has_turns else []
    if settings.get("tools"):
        given += ["--tools", *settings["tools"]]
    for name, value in values.items():
        given += [f"--{name}", value if isinstance(value, str) else json.dumps(value)]
    return (
        f"Wrote {sum(map(len, kept.values())):,} answers to {len(kept):,} of {len(sampled):,} questions into {file}. "
        f"Left out: {left_out}.\nFor the run's own prompts, train with: "
        + shlex.join(["open-r1", "sft", "--dataset_name", str(flags.output_dir), *given])
    )


def _select(
    run: RunFolder, flags: SFTDataFlags, ends: Sequence[int], settings: Record
) -> tuple[dict[int, list[_Answer]], Counter[str]]:
    """Each row's distinct answers, oldest first, and how many rollouts were left out for each reason."""
    kept: dict[int, list[_Answer]] = defaultdict(list)
    counts: Counter[str] = Counter()
    for rollout in read_whole_records(run.rollouts):
        answer = _Answer(rollout["completion"].strip(), recorded_turns(rollout, run.rollouts.parent))
        outcome = None if flags.rewards else outcome_of(rollout)
        rewards = [_reward(rollout["rewards"], name) for name in flags.rewards or _default_rewards(rollout, settings)]
        is_unfinished = rollout["completion_ids"][-1] not in ends and not (answer.turns and answer.turns[-1].is_cut_off)
        has_its_opening = bool(answer.turns) and answer.turns[0].role == "user" and not settings.get("images_func")
        if not rewards and not (outcome and outcome[1]):
            counts["not won"] += 1
        elif any(value is None or value < flags.min_reward for value in rewards):
            counts["below --min_reward"] += 1
        elif is_unfinished or rollout.get("cut_off") or not answer.is_whole:
            counts["cut off or empty"] += 1
        elif any(turn.is_error for turn in answer.turns):
            counts["with a tool's error"] += 1
        elif answer.turns and rollout.get("altered") and not has_its_opening:
            counts["with another prompt than their row's"] += 1
        else:
            answers = kept[rollout["row"]]
            if answer in answers:
                answers.remove(answer)
                counts["repeated"] += 1
            elif len(answers) == flags.max_per_row:
                del answers[0]
                counts["beyond --max_per_row"] += 1
            answers.append(answer)
    return kept, counts


def _default_rewards(rollout: Record, settings: Record) -> list[str]:
    """No reward has to be earned in a game: its environment says whether it was won."""
    is_a_game = outcome_of(rollout) or (settings.get("environment") and not rollout["rewards"])
    return [] if is_a_game else ["accuracy"]


def _reward(rewards: Mapping[str, float | None], name: str) -> float | None:
    for logged in (name, f"{name}_reward"):
        if logged in rewards:
            return rewards[logged]
    raise UsageError(f"--rewards: the run has no {name}.{suggestion(name, rewards)} It has {', '.join(rewards)}.")


def _same_row(examples: Examples, sampled: Record) -> Example:
    """The row that a record was sampled from.

    It is checked, because answers under another row's image would poison the data without a sign.
    """
    example = examples[sampled["row"]] if sampled["row"] <= examples.rows[-1] else None
    if example is None or not _is_recorded_as(example, sampled):
        raise UsageError(
            f"Row {sampled['row']} of {examples.name} is not the one that the run sampled. It has changed."
        )
    with example.place.named_in_errors():
        for image in example.images:
            image_size(image)
    return example


def _is_recorded_as(example: Example, sampled: Record) -> bool:
    """Whether a record describes this row.

    Records from before options were shown hold the question without them, and the solution as its column has it.
    """

    def file_names(sources: Sequence[Any]) -> list[str | None]:
        return [Path(source).name if isinstance(source, str | Path) else None for source in sources]

    paths = [entry.get("path") for entry in (*sampled["images"], *sampled.get("videos", ()))]
    solutions = [example.solution, *Cells(example.columns).filled(SOLUTION_COLUMNS).values()]
    return (
        (example.question == sampled["question"] or example.question.startswith(f"{sampled['question']}\nA. "))
        and str(sampled["solution"]) in map(str, solutions)
        and file_names([*example.images, *map(whole_video, example.videos)]) == file_names(paths)
    )


def _records(example: Example, answers: Sequence[_Answer], folder: Path) -> Iterator[Record]:
    """Yield an SFT record for each answer.

    The question is written as the data has it, so that the same flags make the same prompt of it.
    """
    question = {**example.fields, **example.asked, **({"task": example.task} if example.task else {})}
    row = example.place.row
    media = {"images": [_saved(image, folder, f"images/{row}-{i}.png") for i, image in enumerate(example.images)]}
    if example.videos:
        media["videos"] = [_saved(video, folder, f"videos/{row}-{i}") for i, video in enumerate(example.videos)]
    for answer in answers:
        completion = [_message(turn, folder) for turn in answer.turns] or answer.text
        yield {**question, **media, "completion": completion, "solution": example.solution}


def _message(turn: Turn, folder: Path) -> Record:
    """Write a turn as a message, with a copy of each image, since the run's go when it is overwritten."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": _saved(load_image(part), folder, f"images/{part.name}")}
        for part in turn.parts
    ]
    return {"role": turn.role, **({"name": turn.name} if turn.name else {}), "content": content}


def _saved(source: Any, folder: Path, name: str) -> Any:
    """Where an image, a video or its frames are. What the data embeds is written to `name` first."""
    if isinstance(source, Path):
        return str(source.resolve())
    if isinstance(source, VideoSegment):
        return {"path": _saved(source.file, folder, name), **source.record()}
    if isinstance(source, tuple):
        return [_saved(frame, folder, f"{name}-{index}.png") for index, frame in enumerate(source)]
    (folder / name).parent.mkdir(exist_ok=True)
    if name.endswith(".png"):
        load_image(source).save(folder / name)
    else:
        (folder / name).write_bytes(source)
    return name
