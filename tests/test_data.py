import io
import itertools
import json
import math
import random
from collections import Counter

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from open_r1.cli import main
from open_r1.data import scenes
from open_r1.data.chats import Template, texts
from open_r1.data.examples import Examples
from open_r1.data.images import image_size, load_image
from open_r1.data.sources import dataset_source, open_sources
from open_r1.data.textfiles import read_records
from open_r1.errors import UsageError
from tests.support import data

SIZES = [(30, 20), (10, 40)]
EXPECTED = [(row, f"Row {row}?", f"<answer> {row} </answer>", [size]) for row, size in enumerate(SIZES)]


def read(name, **options):
    examples = Examples(open_sources(str(name), **options), Template(), needs_solution=True)
    return [(e.place.row, e.question, e.solution, [load_image(image).size for image in e.images]) for e in examples]


@pytest.fixture
def jsonl(tmp_path):
    return data.write_r1v_file(tmp_path / "jsonl", [[size] for size in SIZES])


@pytest.fixture
def table():
    records = [{"image": data.picture(sizes[0]), "problem": q, "solution": s} for _, q, s, sizes in EXPECTED]
    return datasets.Dataset.from_list(records)


def test_every_kind_of_source_gives_the_same_rows(tmp_path, jsonl, table):
    table.to_parquet(tmp_path / "one.parquet")
    for shard in range(2):
        table.select([shard]).to_parquet(tmp_path / "clone" / "data" / f"train-0000{shard}-of-00002.parquet")
    table.select([0]).to_parquet(tmp_path / "clone" / "data" / "test-00000-of-00001.parquet")
    table.save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(train=table).save_to_disk(tmp_path / "splits")
    (tmp_path / "jsonl" / "list.json").write_text(json.dumps(data.read_jsonl(jsonl), indent=1))
    (tmp_path / "mix.yaml").write_text("datasets:\n  - json_path: jsonl/train.jsonl\n")
    for name in (jsonl, "jsonl", "jsonl/list.json", "one.parquet", "clone", "saved", "splits", "mix.yaml"):
        assert read(tmp_path / name) == EXPECTED, name
    assert read(tmp_path / "clone", splits=["test"]) == EXPECTED[:1]


@pytest.mark.parametrize(
    ("name", "hub_name"),
    [
        ("someone/counting", "someone/counting"),
        (data.ROOT / "data_config" / "clevr.yaml", "leonardPKU/clevr_cogen_a_train"),
        (data.ROOT / "data_config" / "geoqa.yaml", "leonardPKU/GEOQA_R1V_Train_8K"),
    ],
)
def test_a_hub_name_goes_to_the_hub(monkeypatch, table, name, hub_name):
    hub = {hub_name: datasets.DatasetDict(train=table)}
    monkeypatch.setattr(datasets, "load_dataset", lambda path, config: hub[path])
    assert read(name) == EXPECTED
    with pytest.raises(UsageError, match=r"no split 'test'\. Its splits: train"):
        read(name, splits=["test"])


def test_r1vs_evaluation_columns_with_an_image_folder(tmp_path, jsonl):
    file = data.write_jsonl(tmp_path / "e.jsonl", [{"Image_Path": ".\\0-0.png", "question": "Q", "ground_truth": 0}])
    assert read(file, image_folder=str(tmp_path / "jsonl")) == [(0, "Q", 0, SIZES[:1])]


json_values = st.none() | st.integers() | st.text()


@given(
    st.lists(st.dictionaries(st.text(), json_values), max_size=4),
    st.sampled_from(["\n", "\r\n", "\n\n", " \r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_jsonl_reads_the_same_however_it_was_saved(tmp_path_factory, records, newline, encoding):
    path = tmp_path_factory.getbasetemp() / "saved.jsonl"
    path.write_bytes(newline.join(json.dumps(record, ensure_ascii=False) for record in records).encode(encoding))
    assert read_records(path) == records


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"problem": "a", "solution": 1}\n\n{"problem": ', "line 3: not valid JSON"),
        ("3\n", "line 1: expected a JSON object"),
        ("", "has no rows"),
        ('{"query": "a", "solution": 1}', "row 0 of .* no question.* columns are query, solution"),
        ('{"problem": " ", "solution": 1}', "no question"),
        ('{"problem": "a", "label": 1}', "no solution.* columns are problem, label"),
        ('{"problem": "a", "solution": 1, "img": "a.png"}', "column 'img' holds an image"),
        (
            '{"problem": "<image><image>", "solution": 1, "image": "a.png"}',
            r"places for 2 image\(s\), but the row holds 1",
        ),
        ('{"problem": "a", "solution": 1, "image": 5}', "an image must be a path"),
        ('{"problem": "a", "solution": 1, "image": "a.png"}', r"a\.png does not exist"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "bad.jsonl").write_text(content)
    with pytest.raises(UsageError, match=message):
        read(tmp_path / "bad.jsonl")


def test_images_come_first_unless_the_question_places_them():
    def kinds(question):
        (message,) = Template("{question}!").chat(question, 2)
        return [part.get("text", part["type"]) for part in message["content"]]

    assert kinds("a") == ["image", "image", "a!"]
    assert kinds("a<image>b<image>") == ["a", "image", "b", "image", "!"]


@given(st.text().filter(lambda text: "<image>" not in text) | st.sampled_from(["{question}", "{0} {x!r}"]))
def test_a_question_reaches_the_chat_unchanged(question):
    assert texts(Template("{a} {question}", "Be brief.").chat(question, 1)) == ["Be brief.", "{a} " + question]


def test_arrows_null_fields_do_not_turn_text_into_images():
    (row,) = data.rows([[(8, 8)]])
    row["prompt"][0]["content"] = [{"type": "image", "text": None}, {"type": "text", "text": "Q", "image": None}]
    (example,) = Examples([dataset_source(datasets.Dataset.from_list([row]), "rows")])
    assert example.prompt == data.chat("Q", 1)


def test_a_transformed_dataset_keeps_its_transform(table):
    halved = table.with_transform(lambda batch: batch | {"image": [image.reduce(2) for image in batch["image"]]})
    assert image_size(Examples([dataset_source(halved, "rows")])[0].images[0]) == (15, 10)


def test_transparency_becomes_white_and_photos_turn_upright():
    assert load_image(Image.new("RGBA", (2, 2), (255, 0, 0, 0))).getpixel((0, 0)) == (255, 255, 255)
    assert load_image(Image.new("I;16", (2, 2), 257 * 100)).getpixel((0, 0)) == (100, 100, 100)
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    data.picture((30, 20)).save(file, "JPEG", exif=exif)
    assert image_size(file.getvalue()) == load_image(load_image(file.getvalue())).size == (20, 30)


@given(st.integers(1, scenes.MOST_SHAPES), st.integers(0, 1000))
def test_a_scene_holds_its_count_of_separate_shapes(count, seed):
    shapes = scenes.lay_out(count, random.Random(seed))
    assert len(shapes) == count
    assert all(math.dist((a.x, a.y), (b.x, b.y)) > a.radius + b.radius for a, b in itertools.combinations(shapes, 2))
    image = scenes.draw(shapes)
    assert all(image.getpixel((shape.x, shape.y)) != (255, 255, 255) for shape in shapes)


def test_scenes_are_seeded_balanced_and_held_out(tmp_path):
    def draw(name):
        assert main(["scenes", f"--output_dir={tmp_path / name}", "--train_rows=10", "--test_rows=10"]) == 0
        return [file.read_bytes() for file in sorted((tmp_path / name / "images").iterdir())]

    images = draw("a")
    assert images == draw("b") and len(set(images)) == 20
    assert set(Counter(solution for _, _, solution, _ in read(tmp_path / "a", splits=["test"])).values()) == {2}
