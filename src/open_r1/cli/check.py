"""`open-r1 check`: read the data as training would, and say what is wrong with it."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from open_r1.data.accounting import account_lines
from open_r1.data.chats import field_names
from open_r1.data.example import Example
from open_r1.data.images import load_image
from open_r1.data.options import SplitOptions, TrainingRowFlags
from open_r1.data.replies import REPLIES_OF, replies_of
from open_r1.data.splits import TRAIN, Split
from open_r1.data.turns import REWARD_COLUMNS
from open_r1.data.videos import VideoSegment, VideoSettings, VideoSource
from open_r1.dataset.checking import CheckedRows, RowChecker
from open_r1.dataset.overlap import find_overlap, refusal_of
from open_r1.dataset.rehearsal import RehearsalFlags, default_reward_names
from open_r1.grading.solutions import as_text
from open_r1.rewards.calling import check_signatures
from open_r1.rewards.judge import JudgeFlags
from open_r1.rewards.lookup import DEFAULT_REWARDS, KNOWN_REWARDS, find_rewards, needs_solution
from open_r1.rewards.tasks import TaskRewards
from open_r1.tools.options import ToolFlags, default_to_levels, has_environment, is_paid_by_environment
from open_r1.utils.errors import UsageError
from open_r1.utils.files import read_mapping
from open_r1.utils.flags import build, flag
from open_r1.utils.parser import ConfigFlags, Parser

if TYPE_CHECKING:
    from open_r1.modeling.encoding import PromptEncoder

_MAIN_FLAGS = (
    "dataset_name eval_dataset_name model_name_or_path config trainer question_column solution_column image_column "
    "image_folder reward_funcs max_prompt_length max_pixels json"
)
_NEEDING_A_MODEL = (
    "max_prompt_length",
    "max_length",
    "max_pixels",
    "min_pixels",
    "max_frame_pixels",
    "min_frame_pixels",
    "think_tag",
    "box_order",
)
_SAMPLES = 5
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass
class TrainerFlags(ConfigFlags):
    """The flags of `check` and `plan`, which both look at a training command without running it."""

    trainer: str | None = flag(None, "The command to be run. Default: grpo, or a run.json's.", choices=list(REPLIES_OF))
    json: bool = flag(False, "Print one JSON object.", action="store_true")


@dataclass
class CheckFlags(SplitOptions, TrainerFlags, TrainingRowFlags, ToolFlags, JudgeFlags, RehearsalFlags):
    """List the rows that training would skip, and those that are held out too."""

    dataset_train_split: str = flag(TRAIN, "The split to read, as in training.", aliases=["--dataset_split"])
    reward_funcs: list[str] | None = flag(None, KNOWN_REWARDS)
    model_name_or_path: str | None = flag(None, "Also measure the prompts with this model's processor.")
    max_length: int | None = flag(None, "List the rows with more tokens, reply included.")
    max_completion_length: int = flag(512, "For the length reward.")
    assistant_only_loss: bool | None = flag(None, "Read the rows as traces.")
    teacher_hint: str | None = flag(None, "As in distillation: the columns that it names are not shown to the model.")


def trainer_of(flags: TrainerFlags) -> str:
    summary = read_mapping(flags.config).get("summary", {}) if flags.config else {}  # of a run.json
    return flags.trainer or summary.get("trainer", "grpo")


def main(argv: Sequence[str]) -> str:
    parser = Parser([CheckFlags], "open-r1 check", CheckFlags.__doc__, _MAIN_FLAGS)
    default_to_levels(parsed := parser.parse_flags_and_config(argv, is_training_config=True))
    flags = build(CheckFlags, parsed)
    flags.trainer = trainer_of(flags)
    replies = replies_of(flags.trainer, flags)
    if replies and flags.reward_funcs:
        raise UsageError(f"--reward_funcs has no effect with --trainer {flags.trainer}.")
    if flags.max_length is not None and not replies:
        raise UsageError(f"--max_length has no effect with --trainer {flags.trainer}. Use --max_prompt_length.")
    if flags.assistant_only_loss and flags.trainer != "sft":
        raise UsageError("--assistant_only_loss goes with --trainer sft.")
    finding = flags.max_completion_length, flags
    defaults = () if has_environment(flags) else DEFAULT_REWARDS
    reward_funcs = [] if replies else find_rewards(flags.reward_funcs or defaults, *finding)
    split = Split(flags.dataset_train_split)
    examples = flags.examples(split, needs_solution(reward_funcs), replies, needs_question=not has_environment(flags))
    encoder = _encoder(flags)
    if not (replies or flags.reward_funcs or is_paid_by_environment(flags, examples)):
        reward_funcs = find_rewards(default_reward_names(examples, encoder))
    rewards = None if replies else TaskRewards(reward_funcs, None, examples.task_settings, *finding)
    checker = RowChecker(
        encoder,
        flags.max_prompt_length,
        max_bad_rows=flags.max_bad_rows,
        decodes_images=True,
        measures_prompts=True,
        max_length=flags.max_length,
        video=encoder.video if encoder else VideoSettings.of(flags),
        rewards=rewards,
        trains=True,
        allows_unpaid=flags.allow_unpaid_answers,
        allows_missing_media=flags.allow_missing_media or bool(flags.environment),
        teacher_columns=field_names(flags.teacher_hint or ""),
    )
    rows = checker.check(examples)
    if rows.usable and rewards:
        of_turns = REWARD_COLUMNS if flags.tools or flags.environment else ()
        check_signatures(rewards.functions, [*rows.column_names, *of_turns])
    report = _report(rows, encoder)
    if flags.eval_dataset_name or flags.dataset_test_split:
        held_out = flags.held_out_examples(needs_solution(reward_funcs), replies, not has_environment(flags))
        report |= _of_the_split(rows, rows.checker.check(held_out), flags)
    return json.dumps(report) if flags.json else _as_text(report, len(examples))


def _encoder(flags: CheckFlags) -> "PromptEncoder | None":
    if flags.model_name_or_path is None:
        for name in _NEEDING_A_MODEL:
            if getattr(flags, name) is not None:
                raise UsageError(f"--{name} needs --model_name_or_path, whose processor makes the tokens.")
        return None
    from open_r1.runs.saved_model import find_checkpoint
    from open_r1.tools.interaction import interaction_for

    checkpoint = find_checkpoint(flags.model_name_or_path, quantizes_base=False)
    encoder = checkpoint.encoder(flags.min_pixels, flags.max_pixels, VideoSettings.of(flags))
    encoder.habits = encoder.habits.with_settings(vars(flags))
    interaction_for(flags, encoder, checkpoint.config)
    return encoder


def _report(rows: CheckedRows, encoder: "PromptEncoder | None") -> dict[str, Any]:
    samples = [rows.examples[row] for row in rows.usable[:_SAMPLES]]
    report = {
        "rows": len(rows.usable),
        "problems": [problem.record() for problem in rows.problems],
        "samples": [_sample(example, rows.checker.video) for example in samples],
        "columns": rows.columns,
        "refusal": rows.refusal(),
        "warnings": rows.warnings,
    }
    if lengths := rows.prompt_lengths:
        report["prompt_tokens"] = {
            name: lengths[max(math.ceil(len(lengths) * percent / 100) - 1, 0)] for name, percent in _PERCENTILES.items()
        }
    if encoder is not None and samples:
        images = [load_image(image) for image in samples[0].images]
        clips = [encoder.load_video(video) for video in samples[0].videos]
        report["prompt"] = encoder.shown(encoder.encode(samples[0].prompt, images, clips))
    return report


def _of_the_split(rows: CheckedRows, held_out: CheckedRows, flags: CheckFlags) -> dict[str, Any]:
    overlap = find_overlap(rows, held_out, by_columns=has_environment(flags))
    is_refused = overlap and flags.held_out_overlap in (None, "refuse")
    return {
        "overlap": [{"row": found.trained.row, "eval_row": found.held_out.row} for found in overlap],
        "overlap_places": list(map(str, overlap)),
        "eval_rows": len(held_out.usable),
        "eval_problems": [problem.record() for problem in held_out.problems],
        "refusal": rows.refusal() or held_out.refusal() or (refusal_of(overlap, held_out) if is_refused else None),
    }


def _sample(example: Example, video: VideoSettings) -> dict[str, Any]:
    return {
        "problem": example.question,
        "solution": "" if example.solution is None else as_text(example.solution),
        "images": [list(load_image(image).size) for image in example.images],
        **({"videos": [_clip(source, video) for source in example.videos]} if example.videos else {}),
        **({"task": example.task} if example.task else {}),
        **({"replies": example.replies} if example.replies else {}),
    }


def _clip(source: VideoSource, video: VideoSettings) -> dict[str, Any]:
    return asdict(video.shape(source)) | (source.record() if isinstance(source, VideoSegment) else {})


def _problem_line(problem: dict[str, Any]) -> str:
    return f"  row {problem['source_row']} of {problem['source']}: {problem['reason']}"


def _as_text(report: dict[str, Any], total: int) -> str:
    lines = [f"{report['rows']:,} of {total:,} rows are usable."]
    lines += map(_problem_line, report["problems"])
    if "overlap" in report:
        lines.append(f"{report['eval_rows']:,} held-out rows are usable.")
        lines += map(_problem_line, report["eval_problems"])
        lines.append(f"{len(report['overlap']):,} training rows are among them.")
        lines += [f"  {places}" for places in report["overlap_places"]]
    if report["refusal"]:
        # The bad rows are listed above already.
        refusal = report["refusal"]
        lines.append("Training would not start. " + (refusal.partition(". ")[0] + "." if "\n" in refusal else refusal))
    lines += [f"Warning: {warning}" for warning in report["warnings"]]
    if report["columns"]:
        lines += ["", *(f"Columns {line}" for line in account_lines(report["columns"]))]
    for sample in report["samples"][:1]:
        sizes = ", ".join(f"{width}×{height}" for width, height in sample["images"]) or "none"
        lines += ["", "The first usable row:", f"  question  {sample['problem']!r}"]
        lines += [f"  solution  {sample['solution']!r}", f"  images    {sizes}"]
        for clip in sample.get("videos", ()):
            size, apart = "×".join(map(str, clip["size"])), clip["seconds_apart"]
            start = f", from {clip['video_start']:g} s" if "video_start" in clip else ""
            lines.append(f"  video     {size}, {clip['frames']} frames {apart:.3g} s apart{start}")
        lines += [f"  reply     {reply!r}" for reply in sample.get("replies", ())]
    if "prompt_tokens" in report:
        lines += ["", "Prompt tokens: " + ", ".join(f"{name} {n}" for name, n in report["prompt_tokens"].items())]
    if "prompt" in report:
        lines += ["", "That row's prompt, as the model sees it:", report["prompt"]]
    return "\n".join(lines)
