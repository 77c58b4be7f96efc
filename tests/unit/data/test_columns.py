"""No part of a question is lost: passages, system messages, segments, ids, and what becomes of every column."""

import json
import re

import pytest

from open_r1.cli import main
from open_r1.data import layouts
from open_r1.data.chats import texts
from open_r1.data.options import DataOptions
from open_r1.data.recorded import row_digest
from open_r1.data.replies import ANSWER
from open_r1.data.splits import Split
from open_r1.data.videos import VideoSettings
from open_r1.rewards import accuracy_reward
from open_r1.utils.errors import UsageError
from tests.support import data, videos

OPTIONS = ["tall", "wide", "round"]
LISTED = "A. tall\nB. wide\nC. round"
PASSAGE = "The box weighs 2 kg."


@pytest.fixture
def saved(tmp_path):
    data.picture((640, 480)).save(tmp_path / "pic.png")
    videos.write_clip(tmp_path / "clip.mp4", videos.numbered(100))  # 10 s

    def save(*rows, name="rows.jsonl"):
        return data.write_jsonl(tmp_path / name, rows)

    return save


@pytest.fixture
def check(capsys):
    def run(file, *flags):
        capsys.readouterr()
        status = main(["check", "--json", "--dataset_name", str(file), *map(str, flags)])
        printed = capsys.readouterr()
        return json.loads(printed.out) if status == 0 else printed.err

    return run


def read(file, replies=None, question_template="{question}", **options):
    options = DataOptions(file, question_template=question_template, **options)
    return list(options.examples(Split(), needs_solution=False, replies=replies))


def pays(example, answer):
    columns = {"solution": [example.solution], "question_text": [example.question], "option_texts": [example.options]}
    return accuracy_reward([f"<answer>{answer}</answer>"], **columns) == [1]


@pytest.mark.parametrize(
    "row",
    [
        {"option": "A. tall;B. wide; C. round", "answer": "B"},
        {"candidates": OPTIONS, "answer": "wide"},
        {"a0": "tall", "a1": "wide", "a2": "round", "a3": None, "answer": "1"},
        {"Option 1": "tall", "Option 2": "wide", "Option 3": "round", "answer": "B"},
    ],
)
def test_options_reach_the_prompt_and_the_grader(saved, row):
    (example,) = read(saved({"question": "Which?"} | row))
    assert texts(example.prompt) == [f"Which?\n{LISTED}"] and example.options == tuple(OPTIONS)
    assert [pays(example, letter) for letter in "ABC"] == [False, True, False]


def test_numbered_terms_are_no_options(saved):
    (example,) = read(saved({"question": "What is the next term?", "a1": 1, "a2": 1, "answer": 2}))
    assert (example.options, example.solution) == ((), 2)


def test_numbered_texts_that_no_solution_chooses_get_a_warning(saved, check):
    (warning,) = check(saved({"question": "Q", "a0": "tall", "a1": "wide", "answer": "round"}))["warnings"]
    assert "a0, a1 are not shown as options" in warning


def test_options_come_from_the_question_and_not_from_its_passage(saved):
    passage = "A. Ann sings\nB. Bob hums"
    plain, listing, pictured = read(
        saved(
            {"context": passage, "question": "Who hums?", "answer": "Bob"},
            {"context": passage, "question": f"Which?\n{LISTED}", "answer": "B"},
            {"question": "Which?", "options": ["Graph <image>"] * 2, "images": ["pic.png"] * 2, "answer": "B"},
        )
    )
    assert (plain.options, listing.options, len(set(pictured.options))) == ((), tuple(OPTIONS), 2)


@pytest.mark.parametrize(
    ("row", "options", "asked"),
    [
        ({"hint": PASSAGE}, {}, f"{PASSAGE}\nQ"),
        ({"Context": PASSAGE, "hint": "Add."}, {}, f"{PASSAGE}\nAdd.\nQ"),
        ({"context": PASSAGE, "hint": PASSAGE}, {}, f"{PASSAGE}\nQ"),
        ({"context": ["One.", "Two."]}, {}, "One.\nTwo.\nQ"),
        ({"hint": "nan"}, {}, "Q"),
        ({"hint": PASSAGE, "question": "The box  weighs 2 kg. Q"}, {}, "The box  weighs 2 kg. Q"),
        ({"hint": PASSAGE}, {"question_template": "{question} ({hint})"}, f"Q ({PASSAGE})"),
        ({"hint": PASSAGE}, {"passage_column": "none"}, "Q"),
        ({"hint": PASSAGE}, {"layout_version": 1}, "Q"),
        ({"hint": PASSAGE, "a": "One.", "t": "Two."}, {"passage_column": "t,a"}, "Two.\nOne.\nQ"),
        ({"context": PASSAGE}, {"question_column": "context"}, PASSAGE),
        ({"hint": "2"}, {"solution_column": "hint"}, "Q"),
        ({"hint": PASSAGE, "prompt": [{"role": "user", "content": "Whole"}]}, {}, "Whole"),
        ({"context": "It holds 2 cats."}, {}, "It holds 2 cats.\nQ"),
    ],
)
def test_a_passage_is_shown_once(saved, row, options, asked):
    assert texts(read(saved({"question": "Q", "answer": "2"} | row), **options)[0].prompt) == [asked]


def test_images_keep_their_places_beside_a_passage(saved):
    leading, within = read(
        saved(
            {"question": "<image>\nQ", "hint": "P", "image": "pic.png"},
            {"question": "Q", "context": "See <image_1>.", "image_1": "pic.png"},
        )
    )
    assert [part.get("text") for part in leading.prompt[0]["content"]] == [None, "P\nQ"]
    assert [part.get("text") for part in within.prompt[0]["content"]] == ["See ", None, ".\nQ"]


@pytest.mark.parametrize("hint", ["2", "Count them. The answer is 2.", "So the answer is **two**.", r"So \boxed{2}"])
def test_a_hint_that_states_the_solution_is_not_shown_unasked(saved, hint):
    file = saved({"question": "Q", "answer": "2", "hint": hint})
    with pytest.raises(UsageError, match=r"states the solution\. Pass --passage_column none"):
        read(file)
    assert read(file, passage_column="hint")[0].question == f"{hint}\nQ"


def test_a_hint_that_names_the_right_option_is_not_shown_unasked(saved):
    with pytest.raises(UsageError, match="states the solution"):
        read(saved({"question": "Q", "options": ["box", "disc"], "answer": "B", "hint": "The answer is disc."}))


def test_options_that_cannot_be_read_make_a_bad_row(saved):
    file = saved({"question": "Q", "options": "red; blue", "answer": "red"})
    with pytest.raises(UsageError, match=r"not a list of options.*--options_column none"):
        read(file)
    assert read(file, options_column="none")[0].options == ()


def test_a_passage_that_is_left_out_gets_a_warning(saved, check):
    file = saved({"prompt": [{"role": "user", "content": "Q"}], "context": PASSAGE, "answer": "2"})
    assert "--passage_column context shows it" in check(file)["warnings"][0]
    assert check(file, "--passage_column=context")["samples"][0]["problem"] == f"{PASSAGE}\nQ"


def test_a_system_column_is_the_rows_system_message(saved):
    file = saved(*({"system": system, "question": "Q"} for system in ("Count only the blue ones.", "Terse", None)))
    assert [texts(example.prompt) for example in read(file)] == [
        ["Count only the blue ones.", "Q"],
        ["Terse", "Q"],
        ["Q"],
    ]
    assert read(file)[0].prompt[0]["role"] == "system"
    assert row_digest(read(file)[0]) != row_digest(read(file, system_column="none")[0])
    with pytest.raises(UsageError, match="Leave out --system_prompt, or add --system_column none"):
        read(file, system_prompt="Mine.")
    assert texts(read(file, system_prompt="Mine.", system_column="none")[0].prompt) == ["Mine.", "Q"]
    assert texts(read(saved({"system": "nervous system", "question": "Q"}))[0].prompt) == ["Q"]


def test_a_message_column_is_read_only_if_it_holds_a_chat(saved):
    asking = {"role": "user", "content": [{"type": "text", "text": "Q"}, {"type": "image", "image": "pic.png"}]}
    chat, answered, text = read(
        saved(
            {"question": "Q", "answer": "1", "message": json.dumps([{"role": "system", "content": "S"}, asking])},
            {"message": [asking, {"role": "assistant", "content": "7"}]},
            {"question": "Q", "answer": "1", "message": "Fix a typo"},
        ),
        question_template=None,
    )
    assert (texts(chat.prompt), len(chat.images)) == (["S", "Q"], 1)
    assert answered.solution == "7" and "7" not in str(answered.prompt) and text.question == "Q"


@pytest.mark.parametrize(
    ("row", "worked"),
    [
        ({"solution": ["Multiply 5 by 4."], "final_answer": ["$20$"]}, "Multiply 5 by 4."),
        ({"answer": "5 * 4 = <<5*4=20>>20 in all.\n#### 20"}, "5 * 4 = <<5*4=20>>20 in all.\n#### 20"),
    ],
)
def test_the_final_answer_is_graded_against_and_the_working_is_imitated(saved, row, worked):
    file = saved({"question": "Q"} | row)
    assert pays(read(file)[0], "20") and not pays(read(file)[0], "4")
    assert read(file, ANSWER)[0].replies == (worked,)


@pytest.mark.parametrize(
    ("rows", "options", "solutions"),
    [
        ({"Is it red?": "1", "In the chart, does it rise?": 0, "It is round.": 1}, {}, ["Yes", "No", "Yes"]),
        ({"How many are red?": 1, "Can you count the cubes?": 0}, {}, [1, 0]),
        ({"What is x? Do not explain.": 1, "Find y.": 0}, {}, [1, 0]),
        ({"Is it red?": 1, "Is it big?": 0, "How many are red?": 1}, {}, ["Yes", "No", 1]),
        ({"Is it red?": 1, "Is it big?": 0, "Are there cubes, and if so in what number?": 3}, {}, [1, 0, 3]),
        ({"Is it red? Answer 1 or 0.": 1}, {}, [1]),
        ({"Is it red?": 1}, {"question_template": "{question} Say 1 for yes."}, [1]),
        ({"Is it red?": 1}, {"binary_solutions": "numbers"}, [1]),
        ({"It is red.": 1}, {"binary_solutions": "yes_no"}, ["Yes"]),
    ],
)
def test_1_and_0_are_yes_and_no_only_where_the_whole_file_shows_it(saved, rows, options, solutions):
    file = saved(*({"question": question, "answer": answer} for question, answer in rows.items()))
    assert [example.solution for example in read(file, **options)] == solutions


@pytest.mark.parametrize(
    ("row", "options", "frames"),
    [
        ({"start": 6, "end": 8}, {}, [60, 65, 70, 75]),
        ({"start_time": "0:06", "end_time": "00:00:07,0"}, {}, [60, 65]),
        ({"start": 6, "end": 6.3}, {}, [60, 62]),
        ({"start": 9, "end": 12}, {}, [90, 95]),
        ({"start": "5E-01", "end": "1.5"}, {}, [5, 10]),
        ({"start": 8, "end": None}, {}, [80, 85, 90, 95]),
        ({"video": {"path": "clip.mp4", "video_start": 1, "video_end": 2}}, {}, [10, 15]),
        ({"from": 2, "to": 3}, {"segment_columns": "from,to"}, [20, 25]),
        ({"start": 6, "end": 8}, {"segment_columns": "none"}, range(0, 100, 5)),
        ({"start": 30, "end": 40}, {}, range(0, 100, 5)),  # the file is cut already
        ({"start": 6.1, "end": 8, "answer": "From 6 to 8 s"}, {}, range(0, 100, 5)),
    ],
)
def test_a_video_is_cut_to_its_segment(saved, row, options, frames):
    (example,) = read(saved({"video": "clip.mp4", "question": "Q", "answer": "A"} | row), **options)
    clip = VideoSettings().load(example.videos[0])
    assert videos.numbers(clip) == list(frames) and clip.shape == VideoSettings().shape(example.videos[0])


def test_a_segment_that_cannot_be_cut_is_a_bad_row(saved, check):
    times = [(0, 2), (12, 14), (5, 3), ("soon", 3), (0, 9)]
    rows = [{"video": "clip.mp4", "question": "Q", "answer": 1, "start": start, "end": end} for start, end in times]
    reasons = [problem["reason"] for problem in check(saved(*rows), "--max_video_seconds=5")["problems"]]
    expected = ["video lasts 10.0 s.*--segment_columns none", "ends at 3 s", "'soon' is not a time", "lasts 9 s"]
    assert len(reasons) == 4 and all(map(re.search, expected, reasons))
    assert "no segment column, which would be named stop" in check(saved(*rows), "--segment_columns=start,stop")
    assert "takes two names" in check(saved(*rows), "--segment_columns=start")


def test_two_segments_of_one_file_have_different_digests(saved):
    rows = ({"video": "clip.mp4", "question": "Q", "start": start, "end": 8} for start in (0, 4))
    assert len({row_digest(read(saved(row))[0]) for row in rows}) == 2


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        ({"question": "What does the figure show?"}, "with --image_column, and"),
        ({"question": "Who speaks first in the video?"}, "with --video_column, and"),
        ({"question": "如图\uff0c求面积"}, "with --image_column, and"),
        ({"question": "Who speaks?", "video_id": "001", "videoID": "clip"}, "Pass --video_column videoID."),
        ({"question": "Who speaks?", "scene": "clip"}, "Pass --video_column scene."),
        ({"question": "Which is larger?", "figure_id": 7}, "--image_column figure_id, with --image_folder"),
        ({"question": "Which is larger?", "image_url": "https://example.invalid/1"}, "not fetched"),
        ({"question": "The table shows ages.", "table": "x | y"}, "--passage_column table"),
        ({"question": "Q", "chat": '[{"role": "user", "content": [{"type": "image"}]}]'}, "--question_column chat"),
        ({"question": "What is in this image?", "image": None}, "speak of one"),
    ],
)
def test_a_source_that_lost_its_images_is_refused(saved, check, row, advice):
    file = saved(row | {"answer": "2"})
    assert advice in check(file)["refusal"]
    assert check(file, "--image_column=none")["refusal"] is check(file, "--allow_missing_media")["refusal"] is None


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Figure out the sum."},
        {"question": "How many elements are in the image of f?"},
        {"question": "Find the area under the graph of y = x."},
        {"question": "Find x in the diagram. [asy] draw(unitcircle); [/asy]"},
        {"question": "Sum the ages in the table.\nAnn | 3\nBob | 4\nCy | 5"},
        {"question": "How many ads are in the video game?", "has_image": False, "figure": "none", "id": 3},
    ],
)
def test_plain_text_needs_no_flag(saved, check, row):
    assert check(saved(row | {"answer": "2"}))["refusal"] is None


def test_blindness_is_judged_by_source_and_by_model(saved, check, checkpoint, tmp_path):
    speaking = {"question": "What is in the picture?", "answer": "2"}
    assert check(saved(speaking, *[{"question": "1 + 1?", "answer": "2"}] * 9))["refusal"] is None
    assert check(saved(speaking, speaking | {"image": "pic.png"}, name="seen.jsonl"))["refusal"] is None
    saved(speaking, name="blind.jsonl")
    (mix := tmp_path / "mix.yaml").write_text("datasets: [{json_path: seen.jsonl}, {json_path: blind.jsonl}]")
    assert "blind.jsonl has an image" in check(mix, "--model_name_or_path", checkpoint())["refusal"]
    assert check(tmp_path / "blind.jsonl", "--model_name_or_path", checkpoint("qwen2"))["refusal"] is None


def test_an_id_names_its_file(saved, tmp_path):
    for name in ("7.JPG", "twice.png", "twice.jpg"):
        data.picture((8, 8)).save(tmp_path / name)
    (example,) = read(saved({"question": "Q", "figure": 7, "video": "clip"}), image_column="figure")
    assert [path.name for path in example.images + example.videos] == ["7.JPG", "clip.mp4"]
    with pytest.raises(UsageError, match=r"could be .*twice\.png or .*twice\.jpg"):
        read(saved({"question": "Q", "image": "twice"}))


def boxed(*boxes):
    return ({"image": "pic.png", "question": "Where?", "solution": box} for box in boxes)


def test_boxes_with_sizes_are_refused_until_a_flag_reads_them(saved, check):
    file = saved(*boxed(*[[10, 20, 200, 100]] * 8, "<answer>[400, 300, 50.5, 40]</answer>", [[1, 2, 3, 4]]))
    assert re.search("row 8 has .400, 300, 50.5, 40.*--box_format xywh", check(file, "--reward_funcs=iou")["refusal"])
    assert check(file, "--reward_funcs=iou", "--box_format=xywh")["rows"] == 10
    solutions = [example.solution for example in read(file, box_format="xywh")[7:]]
    assert solutions == [[10, 20, 210, 120], "<answer>[400, 300, 450.5, 340]</answer>", [[1, 2, 4, 6]]]
    as_corners = check(file, "--reward_funcs=iou", "--box_format=xyxy")
    assert (as_corners["rows"], as_corners["refusal"]) == (9, None)


def test_one_flipped_box_among_corners_is_only_a_bad_row(saved, check):
    report = check(saved(*boxed(*[[300, 200, 600, 400]] * 9, [200, 100, 100, 150])), "--reward_funcs=iou")
    assert (report["rows"], report["refusal"]) == (9, None)


def test_every_column_of_every_source_is_accounted_for(saved, check, tmp_path, capsys):
    (tmp_path / "own.py").write_text("def near(completions, depth=None, **columns):\n    return [0]\n")
    first = {
        "ID": 1,
        "Question": "Q",
        "image": "pic.png",
        "reward_model": {"ground_truth": "2"},
        "depth": 3,
        "unit": "m",
    }
    turns = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "2"}]
    files = [saved(first, first | {"hint": PASSAGE}, name="a.jsonl"), saved({"conversations": turns}, name="b.jsonl")]
    (mix := tmp_path / "mix.yaml").write_text("datasets: [{json_path: a.jsonl}, {json_path: b.jsonl}]")
    flags = ["--question_template={question} {unit}", "--reward_funcs", "accuracy", f"{tmp_path}/own.py:near"]
    shown = ["Question", "image", "unit", "hint"]
    assert check(mix, *flags)["columns"] == [
        {"sources": files[:1], "shown": shown, "graded": ["reward_model", "depth"], "neither": ["ID"]},
        {"sources": files[1:], "shown": ["conversations"], "graded": ["conversations"], "neither": []},
    ]
    assert main(["check", f"--dataset_name={mix}", *flags]) == 0
    assert f"a.jsonl, shown to the model: {', '.join(shown)}; graded against: reward_model" in capsys.readouterr().out
    pair = check(saved({"question": "Q", "chosen": "a", "rejected": "b", "answer": "a"}), "--trainer=dpo")["columns"][0]
    assert (pair["graded"], pair["neither"]) == (["chosen", "rejected"], ["answer"])


def test_the_docs_list_every_name_in_the_table():
    page = (data.ROOT / "docs" / "data.md").read_text(encoding="utf-8")
    names = [name for line in layouts.LAYOUTS for name in re.split("[ ,]", line.names) if "{" not in name]
    assert [name for name in names if f"`{name}`" not in page] == []


@data.needs_shared_data
def test_the_shared_files_with_unread_columns(check, checkpoint):
    def report(name, *flags):
        return check(data.SHARED_DATA / "unread_columns" / name, "--model_name_or_path", checkpoint(), *flags)

    def column(name, key, *flags):
        found = report(name, *flags)
        assert (found["refusal"], found["problems"]) == (None, [])
        return [sample[key] for sample in found["samples"]]

    assert [len(re.findall("\n[A-D]. ", text)) for text in column("option_string.json", "problem")] == [4] * 3
    assert column("numbered_option_columns.csv", "solution")[0] == "A. blue"
    for template in ("think", "{hint} {question}"):
        assert report("hint_column.tsv", "--question_template", template)["prompt"].count("weighs 2 kg") == 1
    assert "12 m in 4 s" in report("context_column.jsonl")["prompt"]
    assert "system\nCount only the blue" in report("system_column.json")["prompt"]
    assert column("message_column.jsonl", "images") == [[[640, 480]]] * 2
    assert "--video_column videoID" in report("video_by_id.jsonl")["refusal"]
    assert len(column("video_by_id.jsonl", "videos", "--video_column=videoID")) == 2
    assert "--image_column figure_id" in report("image_by_id.json")["refusal"]
    assert column("image_by_id.json", "images", "--image_column=figure_id") == [[[640, 480]]] * 2
    assert "not fetched" in report("image_url_column.jsonl")["refusal"]
    assert [(clip["video_start"], clip["frames"]) for (clip,) in column("video_segment.json", "videos")] == [
        (0, 4),
        (6, 4),
    ]
    assert column("final_answer_column.jsonl", "solution") == ["$20$", r"$9\pi$"]
    assert "--box_format xywh" in report("boxes_xywh.jsonl", "--reward_funcs=iou")["refusal"]
    flags = "--reward_funcs=iou_1000", "--box_format=xywh"
    assert column("boxes_xywh.jsonl", "solution", *flags)[0] == "[100, 80, 300, 240]"
    assert column("yes_no_as_digits.json", "solution") == ["Yes", "No", "Yes"]
