"""Benchmarks' layouts: options, numbered images, marks, and rewards that do not fit the data."""

import base64
import io
import json
import re

import pytest

from open_r1.cli import main
from open_r1.data.chats import texts
from open_r1.data.images import load_image
from open_r1.data.options import DataOptions
from open_r1.data.replies import ANSWER, PAIR
from open_r1.data.splits import Split
from open_r1.rewards import grade
from open_r1.utils.errors import UsageError
from tests.support import data
from tests.support.videos import write_clip

SIZES = {"a.png": (30, 20), "b.png": (10, 40), "wide.png": (640, 480)}
ASKED = "Which?\nA. tall\nB. wide\nC. round"
OPTIONS = ["tall", "wide", "round"]


@pytest.fixture
def saved(tmp_path):
    for name, size in SIZES.items():
        data.picture(size).save(tmp_path / name)

    def save(content, name="rows.jsonl"):
        if isinstance(content, list):
            return data.write_jsonl(tmp_path / name, content)
        (tmp_path / name).write_text(content, encoding="utf-8")
        return str(tmp_path / name)

    return save


@pytest.fixture
def check(capsys):
    def run(file, *flags):
        capsys.readouterr()
        assert main(["check", "--json", "--dataset_name", str(file), *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def read(file, replies=None, **options):
    return list(DataOptions(file, **options).examples(Split(), needs_solution=replies is None, replies=replies))


def shape(example):
    """The prompt, with each image's size in its place."""
    sizes = iter(load_image(image).size for image in example.images)
    return "".join(part.get("text") or str(next(sizes)) for part in example.prompt[0]["content"])


def pays(example, answer):
    return grade(f"<answer>{answer}</answer>", example.solution, example.options, example.question).correct


def encoded(size, kind="PNG"):
    data.picture(size).save(file := io.BytesIO(), kind)
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize(
    "row",
    [
        {"options": OPTIONS, "answer": "B"},
        {"Choices": OPTIONS, "answer": "wide"},
        {"options": str(OPTIONS), "answer": "(B)"},
        {"options": ["A. tall", "B. wide", "C. round"], "solution": "<answer>B</answer>"},
        {"options": "(A) tall (B) wide (C) round", "answer": "B"},
        {"options": dict(zip("ABC", OPTIONS, strict=True)), "answer": "b"},
        {"choices": {"text": OPTIONS, "label": ["A", "B", "C"]}, "answer": "B"},
        {"A": "tall", "B": "wide", "C": "round", "D": None, "answer": "B"},
        {"a": "tall", "b": "wide", "c": "round", "x": 1, "answer": "B"},
        {"option_a": "tall", "option_b": "wide", "option_c": "round", "answer": "B"},
        {"question": ASKED, "options": OPTIONS, "answer": "B"},
    ],
)
def test_options_are_shown_once_and_paid_by_letter_or_text(saved, row):
    (example,) = read(saved([{"question": "Which?"} | row]), question_template="{question}")
    assert texts(example.prompt) == [ASKED] == [example.question] and not example.notes
    assert [pays(example, answer) for answer in ("B", "wide", "A", "tall", "1")] == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("answers", "letters"), [([0, 2, 1], "ACB"), ([1, 3, 2], "ACB"), (["20", "30", "10"], "BCA"), ([20, 30, 10], "BCA")]
)
def test_many_rows_tell_an_options_number_from_its_text(saved, answers, letters):
    examples = read(saved([{"question": "Which?", "choices": ["10", "20", "30"], "answer": own} for own in answers]))
    assert [letter for example in examples for letter in "ABC" if pays(example, letter)] == list(letters)


def test_a_list_of_letters_needs_them_all(saved):
    (example,) = read(saved([{"question": "Which?", "options": OPTIONS, "answer": ["A", "C"]}]))
    assert pays(example, "C, A") and not pays(example, "A")


def test_columns_that_are_no_options_stay_out_of_the_prompt(saved):
    rows = [{"question": "Sum?", "A": 3, "B": 4, "answer": 7}, {"question": "Sum?", "a": 3, "b": 4, "answer": 4}]
    assert [example.question for example in read(saved(rows))] == ["Sum?", "Sum?"]
    assert read(saved([{"question": "Q", "options": OPTIONS, "answer": "B"}]), options_column="none")[0].question == "Q"


def test_a_template_names_any_column_but_the_solution(saved):
    rows = [
        {"question": "Is {hint} so?", "hint": "{question}", "options": ["y", "n"], "answer": "A"},
        {"question": "Q", "answer": 1},
    ]
    first, second = read(saved(rows), question_template="{hint}|{options}|{question}|\\text{hint} {answer} {hnit}")
    assert texts(first.prompt) == ["{question}|A. y\nB. n|Is {hint} so?|\\text{hint} {answer} {hnit}"]
    assert texts(second.prompt) == ["||Q|\\text{hint} {answer} {hnit}"]
    assert [note.split()[0] for note in first.notes] == ["{answer}", "{hnit}"]


def test_a_worked_solution_is_imitated_and_the_short_answer_is_graded(saved, caplog):
    rows = [{"problem": "Q", "solution": own, "answer": "8"} for own in (None, "Twice four corners make eight.")]
    assert [example.solution for example in read(saved(rows))] == ["8", "8"]
    assert "Reading answer" in caplog.text
    assert read(saved(rows), ANSWER)[1].replies == ("Twice four corners make eight.",)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"question": "Is <image 2> or <image 1>?", "image_1": "a.png", "image_2": "b.png"},
            "Is (10, 40) or (30, 20)?",
        ),
        ({"question": "Is <image 1> as <image 1>?", "image_1": "a.png", "image_2": None}, "Is (30, 20) as image 1?"),
        (
            {"question": "Q", "options": ["<image 2>", "no"], "image_1": "a.png", "image_2": "b.png"},
            "(30, 20)Q\nA. (10, 40)\nB. no",
        ),
        ({"question": "Q", "image": "a.png", "image_2": "b.png"}, "(30, 20)(10, 40)Q"),
        ({"question": "Q", "image": "a.png", "image_1": "a.png", "image_2": "b.png"}, "(30, 20)(10, 40)Q"),
        ({"question": "Q", "image_1": "a.png", "image_2": "a.png"}, "(30, 20)(30, 20)Q"),
        ({"question": "Q <image1> R <image2>.", "image": "a.png"}, "Q (30, 20) R ."),
        ({"question": "Q", "image": "absent/1.jpg", "decoded_image": {"path": "a.png"}}, "(30, 20)Q"),
        ({"question": "Is <img>a.png</img> in <img>b.png</img>?"}, "Is (30, 20) in (10, 40)?"),
        ({"question": "Q", "image": encoded((8, 9), "JPEG")}, "(8, 9)Q"),
        ({"question": "Q", "path": "./a.png", "data_type": "image"}, "(30, 20)Q"),
        (
            {
                "messages": [
                    {
                        "role": "user",
                        "content": [
                            {"type": "image_url", "image_url": {"url": "a.png"}},
                            {"type": "text", "text": "Q"},
                        ],
                    }
                ]
            },
            "(30, 20)Q",
        ),
        (
            {
                "messages": [
                    {
                        "role": "user",
                        "content": [{"type": "text", "value": "Q"}, {"type": "image_url", "value": "b.png"}],
                    }
                ]
            },
            "Q(10, 40)",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_image_reaches_its_place(saved, row, expected):
    (example,) = read(saved([row | {"answer": "A"}]), question_template="{question}")
    assert shape(example) == expected and "<image" not in example.question and not example.notes


def test_a_mark_for_an_image_that_the_row_lacks_is_a_bad_row(saved):
    with pytest.raises(UsageError, match="names image 2"):
        read(saved([{"question": "<image 1> or <image 2>?", "image_1": "a.png", "image_2": None, "answer": 1}]))


def test_a_cell_may_name_the_row_that_holds_its_image(saved):
    file = saved(f"index\timage\tquestion\tanswer\n7\t9\tQ\t1\n9\t{encoded((8, 9))}\tQ\t1\n", "rows.tsv")
    assert [load_image(example.images[0]).size for example in read(file)] == [(8, 9), (8, 9)]


def test_a_path_is_a_video_where_the_row_says_so(saved, tmp_path):
    write_clip(tmp_path / "clip.mp4", [data.picture((32, 32))] * 4, fps=2)
    (example,) = read(saved([{"problem": "Q", "path": "clip.mp4", "data_type": "video", "solution": 1}]))
    assert (example.images, example.videos) == ((), (tmp_path / "clip.mp4",))


@pytest.mark.parametrize(
    "content",
    [
        {"7": {"question": "Q", "answer": 1}, "8": {"question": "R", "answer": 2}},
        {"question": {"7": "Q", "8": "R"}, "answer": {"7": 1, "8": 2}},
    ],
)
@pytest.mark.parametrize("indent", [None, 1])
def test_rows_keyed_by_id(saved, content, indent):
    examples = read(saved(json.dumps(content, indent=indent), "rows.json"))
    assert [(example.question, example.solution) for example in examples] == [("Q", 1), ("R", 2)]


def test_ms_swifts_objects_and_rejected_response(saved):
    chat = [{"role": "user", "content": "Where is the <ref-object>?"}, {"role": "assistant", "content": "<bbox>"}]
    row = {"messages": chat, "objects": {"ref": ["cup"], "bbox": [[1, 2, 3, 4]]}, "rejected_response": "Nowhere."}
    (example,) = read(saved([row]), PAIR)
    assert (example.question, example.replies) == ("Where is the cup?", ("[1, 2, 3, 4]", "Nowhere."))


@pytest.mark.parametrize(
    ("cells", "solutions"),
    [
        (["2,5", "3.400", "1.234,5", "1 234,5", "0.125"], ["2.5", None, "1234.5", "1234.5", "0.125"]),
        (["2,5", "3.400 €"], ["2.5", "3400 €"]),
        (["2.5", "3.400"], ["2.5", "3.400"]),
        (["7", "3.400", "3,400"], ["7", None, None]),
    ],
)
def test_a_point_between_semicolons_is_read_as_the_other_rows_use_it(saved, check, cells, solutions):
    report = check(saved("problem;solution\n" + "".join(f"Q;{cell}\n" for cell in cells), "rows.csv"))
    assert [sample["solution"] for sample in report["samples"]] == list(filter(None, solutions))
    assert [problem["row"] for problem in report["problems"]] == [i for i, own in enumerate(solutions) if own is None]


BOX = {"image": "wide.png", "problem": "Where?", "solution": [300, 100, 500, 400]}
BOXED = {"prompt": [{"role": "user", "content": "Think in <think> tags, and answer in \\boxed{}."}], "answer": 1}


@pytest.mark.parametrize(
    ("row", "flags", "said"),
    [
        (BOX, "", "accuracy does not fit 1 of 1 rows tried, such as row 0 .* Use iou\\.$"),
        (BOX, "--reward_funcs iou format", None),
        (BOX, "--reward_funcs point_1000", None),
        (BOX, "--reward_funcs iou --model_name_or_path M", "on a grid from 0 to 1000, which is paid 0.*Use iou_1000"),
        (
            BOX | {"solution": [500, 250, 900, 750]},
            "--reward_funcs iou_1000",
            "outside the 640×480 image. Use iou_unscaled",
        ),
        (BOXED, "--reward_funcs accuracy format", "format does not fit .* Use boxed_format"),
        (BOXED, "", None),
        (BOXED, "--reward_funcs accuracy boxed_format", None),
        (
            {"problem": "Q", "answer": 1},
            "--question_template direct --reward_funcs accuracy format",
            "format does not fit .* leave format out",
        ),
        (
            {"problem": "Q", "answer": "wide", "options": OPTIONS},
            "--reward_funcs relaxed",
            "pays 0 for .*B.* Use accuracy",
        ),
        ({"problem": "Q", "answer": "C, A, B", "options": OPTIONS}, "", None),
        ({"problem": "Q", "answer": "F", "options": OPTIONS}, "", "'F' is none of the options"),
        ({"problem": "Q", "answer": "the long way round " * 4}, "", "prose.* Use judge"),
        ({"problem": "Q", "answer": ["red", "pink"]}, "", None),
        ({"problem": "Q", "answer": "B", "alternatives": OPTIONS}, "", "column alternatives looks like options"),
        ({"problem": "Q", "answer": "B", "alternatives": OPTIONS}, "--options_column alternatives", None),
        ({"problem": "Q", "answer": 1, "image": "a.png", "depth": "b.png"}, "", "column depth holds an image"),
    ],
)
def test_what_would_be_misread_is_named_with_what_fits(saved, check, checkpoint, row, flags, said):
    warnings = check(saved([row]), *(checkpoint() if word == "M" else word for word in flags.split()))["warnings"]
    assert len(warnings) == bool(said) and all(re.search(said, warning) for warning in warnings), warnings


def test_training_says_so_before_any_weights_load(saved, checkpoint, no_weights_load, tmp_path, capsys):
    flags = [
        f"--model_name_or_path={checkpoint()}",
        f"--dataset_name={saved([BOX])}",
        f"--output_dir={tmp_path / 'run'}",
    ]
    assert main(["grpo", *flags]) == 2
    assert "Use iou_1000." in capsys.readouterr().err


@data.needs_shared_data
def test_the_shared_layouts_load_with_no_flags(check):
    files = [file for file in (data.SHARED_DATA / "layouts").glob("*.*") if file.suffix != ".md"]
    reports = {file.name: check(file, *["--trainer=dpo"] * ("rejected" in file.name)) for file in files}
    assert {name: own["problems"] for name, own in reports.items() if own["problems"]} == {}
    assert {name for name, own in reports.items() if own["warnings"]} == {
        *(name for name in reports if name.startswith("box_")),
        "inline_img_tag_dialogue.json",
    }
