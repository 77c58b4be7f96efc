"""Sources, layouts and templates: however the data was saved, it gives the same rows."""

import csv
import io
import json

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from open_r1.data.chats import Template, texts
from open_r1.data.examples import Examples
from open_r1.data.images import image_size, load_image
from open_r1.data.options import DataOptions
from open_r1.data.sources import dataset_source
from open_r1.data.splits import Split
from open_r1.data.tables import CsvTable, JsonTable
from open_r1.utils.errors import UsageError
from tests.support import data

SIZES = [(30, 20), (10, 40)]
EXPECTED = [(row, f"Row {row}?", f"<answer> {row} </answer>", [size]) for row, size in enumerate(SIZES)]


def examples(name=None, split="train", **options):
    return DataOptions(name and str(name), **options).examples(Split(split), needs_solution=True)


def read(name=None, **options):
    return [
        (e.place.row, e.question, e.solution, [load_image(image).size for image in e.images])
        for e in examples(name, **options)
    ]


@pytest.fixture
def jsonl(tmp_path):
    return data.write_r1v_file(tmp_path / "jsonl", [[size] for size in SIZES])


@pytest.fixture
def table():
    records = [{"image": data.picture(sizes[0]), "problem": q, "solution": s} for _, q, s, sizes in EXPECTED]
    return datasets.Dataset.from_list(records)


def test_every_kind_of_source_gives_the_same_rows(tmp_path, jsonl, table):
    table.to_parquet(tmp_path / "v[1].parquet")
    for shard in range(2):
        table.select([shard]).to_parquet(tmp_path / "clone" / "data" / f"train-0000{shard}-of-00002.parquet")
    table.select([0]).to_parquet(tmp_path / "clone" / "data" / "test-00000-of-00001.parquet")
    table.with_format("pandas").save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(train=table).save_to_disk(tmp_path / "splits")
    records, folder = data.read_jsonl(jsonl), tmp_path / "jsonl"
    assert read(folder) == EXPECTED
    (folder / "list.json").write_text(json.dumps(records, indent=1))
    (folder / "wrapped.json").write_text(json.dumps({"data": records}))
    (folder / "indented.json").write_text("\n".join(json.dumps(record, indent=1) for record in records))
    datasets.Dataset.from_list(records).to_csv(folder / "rows.csv")
    datasets.Dataset.from_list(records).to_csv(folder / "rows.tsv", sep="\t", index=True)
    (tmp_path / "mix.yaml").write_text("datasets:\n  - json_path: jsonl\\train.jsonl\n")
    files = [f"jsonl/{name}" for name in ("list.json", "wrapped.json", "indented.json", "rows.csv", "rows.tsv")]
    for name in (jsonl, *files, "v[1].parquet", "clone", "saved", "splits", "mix.yaml"):
        assert read(tmp_path / name) == EXPECTED, name
    assert read(tmp_path / "clone", split="test") == EXPECTED[:1]


def test_a_cloned_dataset_is_read_as_its_card_describes_it(tmp_path, table):
    card = "---\nconfigs:\n"
    for subset, rows in (("both", [0, 1]), ("first", [0])):
        table.select(rows).to_parquet(tmp_path / subset / "part.parquet")
        card += f"- config_name: {subset}\n  data_files:\n  - split: train\n    path: {subset}/*\n"
    (tmp_path / "README.md").write_text(card + "---\n")
    assert read(tmp_path, dataset_config="both") == EXPECTED and read(tmp_path, dataset_config="first") == EXPECTED[:1]
    with pytest.raises(UsageError, match=r"--dataset_config.*both.*first"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "hub_name"),
    [
        ("someone/counting", "someone/counting"),
        (data.ROOT / "data_config" / "clevr.yaml", "leonardPKU/clevr_cogen_a_train"),
        (data.ROOT / "data_config" / "geoqa.yaml", "leonardPKU/GEOQA_R1V_Train_8K"),
    ],
)
def test_a_hub_name_goes_to_the_hub(dataset_hub, table, name, hub_name):
    dataset_hub.publish(hub_name, {"default": {"train": table}})
    assert read(name) == EXPECTED
    with pytest.raises(UsageError, match=r"no split 'test'\. Its splits: train"):
        read(name, split="test")


def test_the_shipped_mix_takes_as_much_counting_as_geometry(dataset_hub):
    sizes = {"leonardPKU/clevr_cogen_a_train": 70000, "leonardPKU/GEOQA_R1V_Train_8K": 8000}
    for name, size in sizes.items():
        dataset_hub.publish(name, {"default": {"train": [{"problem": "?", "solution": 1}] * size}})
    rows = examples(data.ROOT / "data_config" / "clevr_geoqa.yaml").rows
    assert (len(rows), sum(row < 70000 for row in rows)) == (16000, 8000)


def test_a_mix_samples_each_entry_and_rows_keep_their_numbers(tmp_path, jsonl):
    data.write_jsonl(tmp_path / "ten.jsonl", [{"q": f"Q{i}", "answer": i, "image": "0-0.png"} for i in range(10)])

    def sampled(strategy):
        entry = f"{{json_path: ten.jsonl, image_folder: jsonl, question_column: q, sampling_strategy: '{strategy}'}}"
        (tmp_path / "mix.yaml").write_text(f"datasets:\n- json_path: jsonl\n- {entry}\n")
        rows = read(tmp_path / "mix.yaml")
        assert rows[:2] == EXPECTED and all(row[:2] == (row[2] + 2, f"Q{row[2]}") for row in rows[2:])
        return [solution for _, _, solution, _ in rows[2:]]

    assert (sampled("first:3"), sampled("end:25%"), sampled("all")) == ([0, 1, 2], [7, 8, 9], [*range(10)])
    assert sampled("random:4") == sampled("random:40%") != sampled("first:4") and len(set(sampled("random:4"))) == 4
    for strategy in ("last:3", "first", "end:0"):
        with pytest.raises(UsageError, match=f"sampling_strategy {strategy}. Use all, first:N"):
            sampled(strategy)


def test_vlm_r1s_lists_of_files_and_folders(tmp_path, jsonl):
    other = data.write_jsonl(tmp_path / "other.jsonl", data.read_jsonl(jsonl)[:1])
    flags = {"data_file_paths": f"{jsonl}:{other}", "image_folders": f"{tmp_path}/jsonl:{tmp_path}/jsonl"}
    assert read(**flags) == read("this_is_not_used", **flags) == [*EXPECTED, (2, *EXPECTED[0][1:])]
    with pytest.raises(UsageError, match="both name data"):
        read("someone/counting", **flags)
    with pytest.raises(UsageError, match=r"1 folder\(s\) for 2"):
        read(**flags | {"image_folders": str(tmp_path)})


def user(content):
    return [{"role": "user", "content": content}]


LLAVA = [{"from": "human", "value": "<image>\nQ?"}, {"from": "gpt", "value": "7"}]
LAYOUTS = {
    "R1-V": {"image": "0-0.png", "problem": "Q?", "solution": "7"},
    "R1-V evaluation": {"image_path": "./0-0.png", "question": "Q?", "ground_truth": 7},
    "EasyR1": {"images": ["0-0.png"], "problem": "<image>Q?", "answer": "7"},
    "LLaVA": {"image": "0-0.png", "conversations": LLAVA},
    "VLM-R1": {"image": ["0-0.png"], "conversations": [LLAVA[0], {"from": "gpt", "value": 7}]},
    "LLaVA as text": {"image": "0-0.png", "conversations": json.dumps(LLAVA)},
    "messages": {"images": ["0-0.png"], "messages": [*user("<image>Q?"), {"role": "assistant", "content": "7"}]},
    "verl": {"images": [{"path": "0-0.png"}], "prompt": user("<image>Q?"), "reward_model": {"ground_truth": "7"}},
    "TRL": {"image": "0-0.png", "prompt": user("Q?"), "solution": "7"},
    "TRL with parts": {"images": ["0-0.png"], "prompt": data.chat("Q?", 1), "solution": "7"},
    "mixed": {"Image": ".\\0-0.png", " QUESTION ": " Q? ", "Answer": 7},
    "from Windows": {"image": "C:\\Users\\me\\jsonl\\0-0.png", "prompt": "Q?", "solution": 7},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_every_layout_gives_the_same_prompt(tmp_path, jsonl, layout, suffix):
    row, file = LAYOUTS[layout] | {"level": "hard"}, tmp_path / "jsonl" / f"rows.{suffix}"
    if suffix == "jsonl" or (suffix, layout) == ("parquet", "VLM-R1"):  # Arrow cannot mix its types
        data.write_jsonl(file := file.with_suffix(".jsonl"), [row])
    elif suffix == "parquet":
        datasets.Dataset.from_list([row]).to_parquet(file)
    else:
        with file.open("w", newline="") as out:
            csv.writer(out).writerows([row, row.values()])
    (example,) = examples(file, question_template="Say: {Question}")
    assert example.prompt == data.chat("Say: Q?", 1) and [image_size(image) for image in example.images] == SIZES[:1]
    assert (example.question, str(example.columns["solution"]), example.columns["level"]) == ("Q?", "7", "hard")


def test_by_default_a_question_gets_the_think_template_and_a_ready_chat_none(tmp_path, jsonl):
    file = data.write_jsonl(tmp_path / "jsonl" / "rows.jsonl", [LAYOUTS["LLaVA"], LAYOUTS["verl"]])
    llava, verl = examples(file)
    assert "<think>" in texts(llava.prompt)[0] and texts(verl.prompt) == ["Q?"]


def test_flags_map_any_other_names(tmp_path, jsonl):
    row = {"pic": "0-0.png", "Query": "Row 0?", "problem": "not this", "meta": {"gold": "<answer> 0 </answer>"}}
    file = data.write_jsonl(tmp_path / "rows.jsonl", [row])
    names = {"image_column": "pic", "question_column": "query", "solution_column": "meta.gold"}
    assert read(file, image_folder=str(tmp_path / "jsonl"), **names) == EXPECTED[:1]
    with pytest.raises(UsageError, match=r"no image column, which would be named pik\. Its columns are pic"):
        read(file, **names | {"image_column": "pik"})


def test_two_columns_that_could_be_meant_are_named(tmp_path, caplog):
    assert read(data.write_jsonl(tmp_path / "r.jsonl", [{"problem": "Q", "solution": 1, "answer": 2}]))[0][2] == 1
    assert "columns solution and answer, which differ. Reading solution; --solution_column" in caplog.text


encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])


@given(
    st.lists(st.dictionaries(st.text(), st.none() | st.integers() | st.text()), max_size=4),
    st.sampled_from(["\n", "\r\n", "\n\n", " \r"]),
    encodings,
)
def test_jsonl_reads_the_same_however_it_was_saved(tmp_path_factory, records, newline, encoding):
    path = tmp_path_factory.getbasetemp() / "saved.jsonl"
    path.write_bytes(newline.join(json.dumps(record, ensure_ascii=False) for record in records).encode(encoding))
    assert list(JsonTable(path)) == records


cells = st.text('ab0 ,;\t"\n{é', min_size=1).map(str.strip).filter(bool)


@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\r\n\r\n"]),
    st.sampled_from(["", "My data, 2025\n\n", "sep=;\n"]),
    encodings,
)
def test_csv_reads_the_same_however_it_was_saved(tmp_path_factory, rows, delimiter, newline, title, encoding):
    text, path = io.StringIO(), tmp_path_factory.getbasetemp() / "saved.csv"
    csv.writer(text, delimiter=delimiter, lineterminator=newline).writerows([("Problem", "answer"), *rows, ("", "")])
    path.write_bytes((title + text.getvalue()).encode(encoding))
    assert list(CsvTable(path, {"problem", "answer"})) == [{"Problem": q, "answer": a} for q, a in rows]


def test_a_decimal_comma_between_semicolons_is_a_point(tmp_path):
    (tmp_path / "rows.csv").write_text("problem;solution\na;2,5\nproblem;solution\nb;0,125 m\nc;007\n")
    assert [solution for _, _, solution, _ in read(tmp_path / "rows.csv")] == ["2.5", "0.125 m", "007"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("jsonl", '{"problem": "a", "solution": 1}\n\n{"problem": ', "row 1 of .*line 3 is not valid JSON"),
        ("json", '[{"problem": "a",\n "solution": }]', "line 2: not valid JSON"),
        ("jsonl", "3\n", "must be a JSON object"),
        ("jsonl", "", "has no rows"),
        ("csv", "problem,solution\n", "has no rows"),
        ("jsonl", '{"ask": "a", "solution": 1}', "no question column.* are ask, solution.*--question_column"),
        ("jsonl", '{"problem": " <image>", "solution": 1}', "its question is empty"),
        ("jsonl", '{"problem": "a", "label": 1}', "no solution column.* are problem, label"),
        ("jsonl", '{"problem": "a", "solution": NaN}', "its solution is empty"),
        ("jsonl", '{"problem": "a", "answer": 1, "Answer": 2}', "columns named 'answer' and 'Answer'"),
        ("jsonl", '{"problem": "a", "solution": 1, "img": "a.png"}', "column 'img' holds an image"),
        ("jsonl", '{"problem": "\\ud83d", "solution": 1}', "half of a character"),
        ("jsonl", '{"problem": "a", "solution": 1, "image": null, "clip": "a.mp4"}', "holds a video"),
        ("jsonl", '{"problem": "a<image><image>", "solution": 1, "image": "a.png"}', "places for 2 image"),
        ("jsonl", '{"problem": "a", "solution": 1, "image": 5.5}', "an image must be a path"),
        ("jsonl", '{"problem": "a", "solution": 1, "image": "a.png"}', r"a\.png does not exist"),
        ("jsonl", '{"problem": "a", "solution": 1, "image": "https://example.org/a.png"}', "is a URL"),
        ("csv", "problem,answer,Answer\na,1,2", "two columns named answer"),
        ("csv", "problem,answer\nRed, or blue?,red", "3 cells under 2 column names"),
        ("csv", 'problem,answer\na,1\n"b,2\nc,3', "line 3: not valid CSV"),
        ("csv", "problem;answer\na;1,200", "could be 1.200 or 1200"),
        ("parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("parquet", "not parquet", "Cannot read .* as parquet"),
        ("xlsx", "", "Data files end in"),
        ("yaml", "datasets:\n- json_path: a.json\n  sampling: all", "Did you mean sampling_strategy"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / f"bad.{name}").write_text(content)
    with pytest.raises(UsageError, match=message):
        read(tmp_path / f"bad.{name}")


def test_images_come_first_unless_the_question_places_them():
    def kinds(question):
        (message,) = Template("Q: {question}!").chat(question, {"image": 2})
        return [part.get("text", part["type"]) for part in message["content"]]

    assert kinds("a") == kinds("<image>\n<image>\na") == ["image", "image", "Q: a!"]
    assert kinds("a<image>b<image>") == ["Q: a", "image", "b", "image", "!"]


@given(st.text().filter(lambda text: "<image>" not in text) | st.sampled_from(["{question}", "{0} {x!r} \\1"]))
def test_a_question_reaches_the_chat_unchanged(question):
    assert texts(Template("{a} {question}", "Be brief.").chat(question, {"image": 1})) == [
        "Be brief.",
        "{a} " + question.strip(),
    ]


def test_arrows_null_fields_do_not_turn_text_into_images():
    (row,) = data.rows([[(8, 8)]])
    row["prompt"][0]["content"] = [{"type": "image", "text": None}, {"type": "text", "text": "Q", "image": None}]
    (example,) = Examples([dataset_source(datasets.Dataset.from_list([row]), "rows")])
    assert example.prompt == data.chat("Q", 1)


def test_a_transformed_dataset_keeps_its_transform(table):
    halved = table.with_transform(lambda batch: batch | {"image": [image.reduce(2) for image in batch["image"]]})
    assert image_size(Examples([dataset_source(halved, "rows")])[0].images[0]) == (15, 10)
