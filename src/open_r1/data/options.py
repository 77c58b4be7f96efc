"""The flags that say which rows to read and how to ask them. Training, `eval` and `check` all take these."""

import copy
import logging
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from open_r1.data.chats import PRESETS, Template, template_text
from open_r1.data.columns import ColumnNames
from open_r1.data.examples import Examples
from open_r1.data.mixes import mix_file, open_mix
from open_r1.data.replies import Replies
from open_r1.data.sources import Source, SourceRequest, open_sources
from open_r1.data.splits import TRAIN, Split
from open_r1.data.tasks import read_tasks
from open_r1.data.videos import VideoFlags
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import flag

logger = logging.getLogger(__name__)

OVERLAP_POLICIES = ("refuse", "skip", "keep")
KNOWN_TEMPLATES = f"A preset ({', '.join(PRESETS)}), text with {{question}}, or a .txt or .jinja file."


@dataclass
class PromptFlags(VideoFlags):
    """How rows become prompts, and how many may fail to."""

    max_pixels: int | None = flag(None, "The largest area of an image as the model sees it.")
    min_pixels: int | None = flag(None, "The smallest area of an image as the model sees it.")
    max_prompt_length: int | None = flag(None, "Skip and report rows with more prompt tokens. Nothing is ever cut.")
    think_tag: str | None = flag(None, "think or thinking: the tag that the presets ask for. Default: the model's.")
    box_order: str | None = flag(None, "xy or yx: how the model writes boxes and points. Default: the model's.")
    max_bad_rows: float = flag(0.2, "Bad rows are skipped and reported. A share above this stops the command.")


@dataclass
class TrainingRowFlags(PromptFlags):
    allow_missing_media: bool = flag(False, "Go on although a source has no images or videos, and seems to need them.")
    held_out_overlap: str | None = flag(
        None,
        "What becomes of training rows that are validated on too. Default: refuse, or as in the resumed run.",
        choices=OVERLAP_POLICIES,
    )


@dataclass
class SourceFlags:
    """Where the rows are, and what their columns hold."""

    dataset_name: str | None = flag(None, "A Hub name, a data file, a folder, a data_config YAML or seeds:0-999.")
    dataset_config: str | None = flag(None, "A subset of a Hub dataset, or of a clone of one.")
    data_file_paths: str | None = flag(None, "Data files with colons between them, in place of --dataset_name.")
    image_folders: str | None = flag(None, "The image folder of each of --data_file_paths, with colons between them.")
    image_folder: str | None = flag(
        None, "Where relative image and video paths start. Default: beside the data file.", aliases=["--image_root"]
    )
    question_column: str | None = flag(None, "The column with the question, if its name is not recognised.")
    solution_column: str | None = flag(None, "The column with the solution, if its name is not recognised.")
    image_column: str | None = flag(None, "The column with the images or their ids, if it is not recognised; or none.")
    video_column: str | None = flag(None, "The column with the videos or their ids, if it is not recognised; or none.")
    options_column: str | None = flag(None, "The column with the options, if its name is not recognised; or none.")
    task_column: str | None = flag(None, "The column with each row's task, if its name is not recognised.")
    tasks: dict[str, Any] | str | None = flag(None, "A YAML file with some tasks' own templates, rewards and weights.")
    first_option_number: str | None = flag(
        None, "0 or 1: the number of option A, where solutions are the options' numbers. Default: as the rows show."
    )
    passage_column: str | None = flag(None, "The columns whose text goes before the question, as in a,b; or none.")
    system_column: str | None = flag(None, "The column with each row's system message, if not recognised; or none.")
    segment_columns: str | None = flag(None, "The two columns with the times to cut a video at, as in a,b; or none.")
    box_format: str | None = flag(None, "xywh if the solutions' boxes are [x, y, width, height]; xyxy if corners.")
    binary_solutions: str | None = flag(
        None, "yes_no or numbers: what the solutions 1 and 0 stand for. Default: as the rows show."
    )
    layout_version: int | None = flag(
        None, "1 reads only the columns that the first releases read. Default: the newest, or the resumed run's."
    )


@dataclass
class DataOptions(SourceFlags):
    """The rows to read, and the template to ask them with."""

    question_template: str | None = flag(None, f"{KNOWN_TEMPLATES} Default: think.")
    system_prompt: str | None = flag(None, "A system message for every prompt. Default: none is added.")

    def __post_init__(self) -> None:
        self.question_template = self.question_template and template_text(self.question_template)
        self.tasks = {name: task.record() for name, task in read_tasks(self.tasks).items()} or None
        if not self.dataset_name and not self.data_file_paths:
            raise UsageError("--dataset_name is required: a Hub name, a data file, a folder or a data_config YAML.")
        if self.image_folders and not self.data_file_paths:
            raise UsageError("--image_folders goes with --data_file_paths. With --dataset_name, use --image_folder.")
        if self.dataset_name and self.data_file_paths:
            if "/" in self.dataset_name or Path(self.dataset_name).exists():
                raise UsageError("--dataset_name and --data_file_paths both name data. Give one of them.")
            # VLM-R1's scripts pass a made-up name beside their files.
            logger.warning(f"Reading --data_file_paths, and not --dataset_name {self.dataset_name}.")

    @property
    def template(self) -> Template:
        return Template(self.question_template, self.system_prompt or None)

    def examples(
        self,
        split: Split,
        needs_solution: bool,
        replies: Replies | None = None,
        needs_question: bool = True,
        config_flag: str = "--dataset_config",
    ) -> Examples:
        sources = self.sources(split, config_flag)
        return Examples(sources, self.template, needs_solution, replies, read_tasks(self.tasks), needs_question)

    def sources(self, split: Split, config_flag: str = "--dataset_config") -> list[Source]:
        """`config_flag` is the flag that `dataset_config` came from."""
        columns = ColumnNames(**{option.name: getattr(self, option.name) for option in fields(ColumnNames)})
        request = SourceRequest(split, self.dataset_config, self.image_folder, columns, config_flag)
        if not self.data_file_paths:
            return _open(str(self.dataset_name), request)
        files = self.data_file_paths.split(":")
        folders = self.image_folders.split(":") if self.image_folders else [""] * len(files)
        if len(folders) != len(files):
            raise UsageError(f"--image_folders names {len(folders)} folder(s) for {len(files)} --data_file_paths.")
        if not all(files):
            raise UsageError(f"--data_file_paths {self.data_file_paths} has an empty entry.")
        requests = [replace(request, image_folder=folder or self.image_folder) for folder in folders]
        return [
            source for file, file_request in zip(files, requests, strict=True) for source in _open(file, file_request)
        ]


@dataclass
class SplitOptions(DataOptions):
    """The rows to train on, and those to validate on."""

    dataset_train_split: str = flag(TRAIN, "The split to train on.")
    dataset_test_split: str | None = flag(None, "The split to validate on. Default: the held-out one with answers.")
    eval_dataset_name: str | None = flag(None, "Rows to validate on. Default: the held-out split of --dataset_name.")
    eval_dataset_config: str | None = flag(None, "A subset of --eval_dataset_name.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eval_dataset_config is not None and self.eval_dataset_name is None:
            raise UsageError("--eval_dataset_config goes with --eval_dataset_name.")

    def held_out_examples(self, needs_solution: bool, replies: Replies | None, needs_question: bool) -> Examples:
        """The rows of --eval_dataset_name or of the held-out split, read with the same flags as the training rows."""
        if self.eval_dataset_name is None:
            split = Split.to_validate(self.dataset_test_split, self.dataset_train_split)
            return self.examples(split, needs_solution, replies, needs_question)
        is_same = self.eval_dataset_name == self.dataset_name
        subset = self.eval_dataset_config or (self.dataset_config if is_same else None)
        other = copy.copy(self)
        other.dataset_name, other.dataset_config, other.data_file_paths = self.eval_dataset_name, subset, None
        split = Split.to_validate(self.dataset_test_split, trained_on=None)
        if is_same and subset == self.dataset_config:
            split = replace(split, trained_on=self.dataset_train_split)
        return other.examples(split, needs_solution, replies, needs_question, "--eval_dataset_config")


def _open(name: str, request: SourceRequest) -> list[Source]:
    return open_mix(mix, request) if (mix := mix_file(name)) else open_sources(name, request)
