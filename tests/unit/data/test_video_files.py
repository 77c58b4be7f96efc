"""Which frames a clip gives, and what is said of one that cannot be used."""

import json

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from open_r1.cli import main
from open_r1.data import video_files
from open_r1.data.chats import Template
from open_r1.data.examples import Examples
from open_r1.data.sources import dataset_source
from open_r1.data.videos import VideoSettings
from open_r1.utils.errors import UsageError
from tests.support import data
from tests.support.videos import numbered, numbers, turn_clockwise, write_clip

FORMATS = {
    "h264.mp4": {},
    "h264.mkv": {},
    "h264.ts": {},  # its times do not start at 0, and it has no index
    "h264.flv": {},
    "fragments.mp4": {"movflags": "frag_keyframe+empty_moov"},
    "open groups.mp4": {"options": {"x264-params": "open-gop=1:keyint=24:b-adapt=0:bframes=3:scenecut=0"}},
    "vp9.webm": {"codec": "libvpx-vp9"},
    "no length.webm": {"codec": "libvpx-vp9", "live": "1"},  # as a browser records
    "mpeg4.avi": {"codec": "mpeg4"},
    "palette.gif": {"codec": "gif", "pixels": "rgb8"},
}


@pytest.fixture
def decoded(monkeypatch):
    """The times of all the frames that get decoded."""
    times, original = [], video_files._decoded
    monkeypatch.setattr(video_files, "_decoded", lambda *given: (times.append(f.time) or f for f in original(*given)))
    return times


@pytest.mark.parametrize("name", FORMATS)
def test_each_frame_is_what_the_clip_shows_at_its_time(tmp_path, name):
    file = write_clip(tmp_path / name, numbered(320), **{"options": {"g": "24"}} | FORMATS[name])
    every_half_second, spread = (VideoSettings(max_frames=most).load(file) for most in (100, 5))
    assert (numbers(every_half_second), every_half_second.seconds_apart) == (list(range(0, 320, 5)), 0.5)
    assert (numbers(spread), spread.seconds_apart) == ([0, 80, 160, 240], 8)
    assert numbers(VideoSettings(max_frames=4).load(file.read_bytes())) == numbers(spread)


def test_uneven_frames_go_by_their_times_and_a_short_clip_repeats_its_last(tmp_path):
    file = write_clip(tmp_path / "a.mkv", numbered(5), times=[0, 0.1, 0.2, 1.2, 2.4])
    assert numbers(VideoSettings().load(file)) == [0, 2, 2, 3, 3, 4]
    assert numbers(VideoSettings().load(write_clip(tmp_path / "b.mp4", numbered(8)[7:]))) == [7, 7]


@pytest.mark.parametrize("kind", ["mp4", "flv", "ts"])
def test_a_long_still_ending_is_neither_lost_nor_taken_for_a_cut(tmp_path, kind):
    file = write_clip(tmp_path / f"a.{kind}", numbered(21), times=[*(place / 10 for place in range(20)), 8.2])
    assert numbers(VideoSettings().load(file)) == [0, 5, 10, 15, *[19] * 13, 20]


@given(count=st.integers(1, 200), fps=st.floats(0.1, 30), most=st.integers(2, 40))
def test_frames_come_in_pairs_within_the_limit_and_span_the_clip(count, fps, most):
    clip = VideoSettings(fps, most).load(tuple(numbered(count, (10, 1))))
    taken = numbers(clip)
    assert len(taken) % 2 == 0 and len(taken) <= most and len(taken) * clip.seconds_apart >= 0.99 * count / fps
    assert taken == [min(int(place * clip.seconds_apart * fps + 1e-6), count - 1) for place in range(len(taken))]
    assert count + count % 2 > most or taken[:count] == list(range(count))


@pytest.mark.parametrize(("key_frames_apart", "most_decoded"), [(10, 150), (1000, 1200)])
def test_a_long_clip_is_not_decoded_whole_or_over_and_over(tmp_path, decoded, key_frames_apart, most_decoded):
    options = {"g": str(key_frames_apart), "sc_threshold": "0", "preset": "ultrafast"}
    clip = VideoSettings(max_frames=8).load(write_clip(tmp_path / "a.mp4", numbered(960), options=options))
    assert numbers(clip) == list(range(0, 960, 120)) and len(decoded) < most_decoded


def test_a_phones_clip_is_turned_upright(tmp_path):
    lying = Image.new("RGB", (64, 32))
    lying.paste("white", (0, 0, 32, 32))
    file = turn_clockwise(write_clip(tmp_path / "a.mp4", [lying] * 2))  # so its left goes to the top
    frame = np.asarray(VideoSettings().load(file).frames[0])
    assert frame.shape == (64, 32, 3) and frame[:28].min() > 200 and frame[36:].max() < 50


def spoil(file, change):
    file.write_bytes(change(file.read_bytes()))


def test_bad_clips_are_reported_by_row_and_barely_decoded(tmp_path, capsys, decoded):
    noise = [data.picture((64, 64), seed) for seed in range(60)]
    write_clip(tmp_path / "good.mp4", noise[:2])
    for name in ("index lost.mp4", "cut.mp4", "cut.mkv"):
        write_clip(tmp_path / name, noise, **{"movflags": "faststart"} if name == "cut.mp4" else {})
        spoil(tmp_path / name, lambda whole: whole[: len(whole) // 2])
    write_clip(tmp_path / "long.mp4", numbered(500))
    write_clip(tmp_path / "long.webm", numbered(500), **FORMATS["no length.webm"])
    (tmp_path / "text.mp4").write_text("Not Found")
    (tmp_path / "empty.mp4").touch()
    noise[0].save(tmp_path / "still.png")
    (tmp_path / "playlist.mp4").write_text("ffconcat version 1.0\nfile good.mp4\n")
    reasons = {
        "index lost.mp4": "it is corrupt",
        "cut.mp4": "is cut off",
        "cut.mkv": "is cut off",
        "long.mp4": "lasts 50 s or more, and --max_video_seconds is 20",
        "long.webm": "lasts 20 s or more",
        "text.mp4": "not a video",
        "empty.mp4": "not a video",
        "playlist.mp4": "not a video",
        "still.png": "is a still image",
        "gone.mp4": "does not exist",
        ".": "is a folder",
        "https://example.invalid/a.mp4": "is a URL",
    }
    rows = [{"video": name, "problem": "Q", "solution": 1} for name in [*reasons, "good.mp4"]]
    given = ["--dataset_name", data.write_jsonl(tmp_path / "rows.jsonl", rows), "--max_video_seconds=20"]
    assert main(["check", *given, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [problem["row"] for problem in report["problems"]] == list(range(len(reasons))) and len(decoded) < 12
    for problem, reason in zip(report["problems"], reasons.values(), strict=True):
        assert reason in problem["reason"]
    assert report["samples"][0]["videos"] == [{"size": [64, 64], "frames": 2, "seconds_apart": 0.5}]


def test_damage_in_the_middle_is_not_painted_over(tmp_path):
    file = write_clip(tmp_path / "a.mp4", [data.picture((64, 64), seed) for seed in range(60)])
    spoil(file, lambda whole: whole[: len(whole) // 2] + bytes(4096) + whole[len(whole) // 2 + 4096 :])
    assert VideoSettings().shape(file).frames == 12
    with pytest.raises(UsageError, match=r"corrupt|damaged"):
        VideoSettings().load(file)


def test_a_clip_whose_prompt_is_too_long_is_not_decoded(checkpoint, tmp_path, capsys, decoded):
    write_clip(tmp_path / "a.mp4", numbered(100))
    rows = data.write_jsonl(tmp_path / "rows.jsonl", [{"video": "a.mp4", "problem": "Q", "solution": 1}])
    given = [f"--dataset_name={rows}", f"--model_name_or_path={checkpoint()}", "--max_prompt_length=150"]
    assert main(["check", *given]) == 0
    assert "more than --max_prompt_length 150" in capsys.readouterr().out and len(decoded) == 1


def read(row, folder, features=None):
    rows = datasets.Dataset.from_list([{"problem": "Q", **row}])
    for name, feature in (features or {}).items():
        rows = rows.cast_column(name, feature)
    return Examples([dataset_source(rows, "rows", folder)], Template("{question}"))[0]


@pytest.mark.parametrize(
    ("row", "parts", "frames"),
    [
        ({"video": "a.mp4"}, "video Q", [None]),
        ({"Videos": ["a.mp4", "b.gif"]}, "video video Q", [None, None]),
        ({"video": ["0.png", "1.JPG"]}, "video Q", [2]),
        ({"videos": "['0.png', '1.png', '2.png']"}, "video Q", [3]),
        ({"videos": [["0.png"], ["1.png", "2.png"]], "problem": "A<video>B<video>"}, "A video B video", [1, 2]),
        ({"video": "a.mp4", "image": "0.png", "problem": "<video>\nQ"}, "image video Q", [None]),
        ({"video": "a.mp4", "problem": "<image>\nQ"}, "video Q", [None]),
        (
            {
                "prompt": [
                    {"role": "user", "content": [{"type": "video", "video": "a.mp4"}, {"type": "text", "text": "R"}]}
                ]
            },
            "video R",
            [None],
        ),
        ({"problem": "Is <video> HTML?"}, "Is <video> HTML?", []),
    ],
)
def test_layouts(tmp_path, row, parts, frames):
    example = read(row, tmp_path)
    content = example.prompt[0]["content"]
    assert (content if isinstance(content, str) else " ".join(p.get("text", p["type"]) for p in content)) == parts
    assert [len(video) if isinstance(video, tuple) else None for video in example.videos] == frames
    assert ("<video>" in example.question) == (not frames)


def test_a_dataset_may_embed_clips_or_frames(tmp_path):
    embedded = {"bytes": write_clip(tmp_path / "a.mp4", numbered(10)).read_bytes(), "path": "a.mp4"}
    for example, expected in (
        (read({"video": embedded}, tmp_path / "elsewhere", {"video": datasets.Video()}), [0, 5]),
        (read({"video": numbered(4)}, tmp_path), [0, 1, 2, 3]),
    ):
        assert [numbers(VideoSettings().load(video)) for video in example.videos] == [expected]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"clip": "a.mp4"}, "Pass --video_column clip"),
        ({"video": None, "problem": "<video>Q"}, r"places for 1 video\(s\), but the row holds 0"),
        ({"video": 3.5}, "a video must be a path"),
    ],
)
def test_a_video_is_never_left_out_in_silence(tmp_path, row, message):
    with pytest.raises(UsageError, match=message):
        read(row, tmp_path)
