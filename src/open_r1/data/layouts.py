"""The table of column names that are read with no flag. To read one more, add a line to `LAYOUTS`."""

import functools
import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

# A resumed run keeps the version that it began with, so that its rows are asked as before.
LAYOUT_VERSION = 2


class Role(Enum):
    """What a column holds."""

    PROMPT = auto()  # a whole prompt, which takes no passage, and as a chat no template
    CHAT = auto()  # the same, but only if the cell is a chat
    QUESTION = auto()
    DIALOGUE = auto()  # its last reply is a solution
    PASSAGE = auto()  # text that goes before the question
    SYSTEM = auto()
    OPTIONS = auto()
    OPTION = auto()  # one to a column
    SOLUTION = auto()
    FINAL_ANSWER = auto()  # a solution that is graded against in preference to any other
    IMAGES = auto()
    IMAGE = auto()  # one to a column, which a mark such as <image 2> names
    IMAGE_OR_VIDEO = auto()  # two columns: a path, and which of the two it is
    VIDEOS = auto()
    SEGMENT = auto()  # two columns: where the video starts and ends
    OBJECTS = auto()  # what fills <ref-object> and <bbox>
    TASK = auto()


class Layout(NamedTuple):
    """One line of the table.

    In a name, `{n}` is a number and `{letter}` a letter, and an underscore before them may be a space or left out.
    """

    role: Role
    names: str  # with spaces between them, and a comma between the two of a pair
    used_by: str
    since: int = LAYOUT_VERSION
    is_fallback: bool = False  # it often stands beside an earlier name, so no warning says that they differ


# Where a row has several columns of one role, the earliest here is read. Every passage is.
LAYOUTS = (
    Layout(Role.PROMPT, "prompt", "TRL, verl", since=1),
    Layout(Role.CHAT, "message", "lmm-r1", is_fallback=True),
    Layout(Role.QUESTION, "problem question", "R1-V, EasyR1, MMMU", since=1),
    Layout(Role.DIALOGUE, "conversations messages", "LLaVA, VLM-R1, ms-swift, OpenAI", since=1),
    Layout(Role.QUESTION, "query", "CharXiv", is_fallback=True),
    Layout(Role.PASSAGE, "context passage", "EMMA, OlympiadBench, BoolQ"),
    Layout(Role.PASSAGE, "body", "ASDiv, SVAMP"),
    Layout(Role.PASSAGE, "hint", "MMBench, ScienceQA"),
    Layout(Role.SYSTEM, "system", "LLaMA-Factory, ms-swift"),
    Layout(Role.OPTIONS, "options choices", "MMMU, MathVista, ScienceQA", since=1),
    Layout(Role.OPTIONS, "option", "We-Math"),
    Layout(Role.OPTIONS, "candidates", "MVBench"),
    Layout(Role.OPTION, "{letter} option_{letter} choice_{letter}", "VLMEvalKit", since=1),
    Layout(Role.OPTION, "a{n} option_{n} choice_{n}", "NExT-QA"),
    Layout(Role.SOLUTION, "solution ground_truth reward_model.ground_truth", "R1-V, verl", since=1),
    Layout(Role.SOLUTION, "answer answers", "EasyR1, MMMU, TextVQA", since=1),
    Layout(Role.SOLUTION, "gt_answer", "HallusionBench"),
    Layout(Role.FINAL_ANSWER, "final_answer", "OlympiadBench"),
    Layout(Role.IMAGES, "decoded_image", "MathVista", since=1, is_fallback=True),
    Layout(Role.IMAGES, "images image image_path image_paths", "TRL, R1-V, LLaVA, We-Math", since=1),
    Layout(Role.IMAGES, "file_name", "the Hub's image folders", since=1, is_fallback=True),
    Layout(Role.IMAGES, "img_filename", "ScreenSpot", is_fallback=True),
    Layout(Role.IMAGE, "image_{n} image_path_{n} image_{n}_path img_{n} img_path_{n} img_{n}_path", "MMMU", since=1),
    Layout(Role.IMAGE_OR_VIDEO, "path,data_type", "Video-R1", since=1),
    Layout(Role.VIDEOS, "videos video video_path video_paths", "LLaVA-Video, MVBench, NExT-QA", since=1),
    Layout(Role.SEGMENT, "start,end start_time,end_time", "MVBench"),
    Layout(Role.SEGMENT, "video_start,video_end", "qwen-vl-utils"),
    Layout(Role.OBJECTS, "objects", "ms-swift", since=1),
    Layout(Role.TASK, "task data_source problem_type", "verl, Video-R1", since=1),
)


@functools.cache
def names_of(*roles: Role, version: int = LAYOUT_VERSION) -> tuple[str, ...]:
    """Return the names that have one of these roles, in order of preference."""
    lines = [line for line in LAYOUTS if line.role in roles and line.since <= version]
    return tuple(name for line in lines for name in line.names.split())


def is_fallback(name: str) -> bool:
    return any(line.is_fallback and name in line.names.split() for line in LAYOUTS)


@functools.lru_cache(maxsize=1024)
def series_in(columns: tuple[str, ...], role: Role, mark: str, version: int) -> tuple[tuple[str, str], ...]:
    """Return the columns that fit a role's names with `mark`, each after what stands in the mark's place."""
    stands_for = {"{n}": r"(\d{1,2})", "{letter}": "([a-z])"}[mark]
    names = [name for name in names_of(role, version=version) if mark in name]
    patterns = [name.replace(f"_{mark}", f"[_ ]?{mark}").replace(mark, stands_for) for name in names]
    matches = ((re.fullmatch(pattern, column.strip(), re.I), column) for column in columns for pattern in patterns)
    return tuple((match[1].upper(), column) for match, column in matches if match)


def layout_version_of(settings: Mapping[str, Any]) -> int:
    """Return the version that a stored run reads its data with. Runs of version 1 do not record it."""
    return settings.get("layout_version", 1 if "dataset_name" in settings else None) or LAYOUT_VERSION
