import itertools
import math
import random
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from open_r1.cli import main, scenes
from tests.support.data import read_jsonl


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
    assert set(Counter(row["solution"] for row in read_jsonl(tmp_path / "a" / "test.jsonl")).values()) == {2}


def test_guesses_keep_the_form_and_say_nothing_about_the_scenes(tmp_path):
    for name, flags in {"true": [], "guessed": ["--guesses"]}.items():
        assert main(["scenes", f"--output_dir={tmp_path / name}", "--train_rows=100", "--test_rows=5", *flags]) == 0
    true, guessed = (
        [row["solution"] for row in read_jsonl(tmp_path / name / "train.jsonl")] for name in ("true", "guessed")
    )
    assert sorted(true) == sorted(guessed) and sum(map(str.__eq__, true, guessed)) < 35
    assert read_jsonl(tmp_path / "true/test.jsonl") == read_jsonl(tmp_path / "guessed/test.jsonl")
