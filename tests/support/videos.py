"""Real encoded clips, and rows that have them."""

import struct
from fractions import Fraction

import numpy as np
from PIL import Image

from tests.support import data

LOSSLESS = {"codec": "libx264rgb", "pixels": "rgb24", "options": {"qp": "0"}}


def write_clip(path, frames, fps=10, codec="libx264", pixels="yuv420p", options=None, times=None, **container):
    """`times` are in seconds, for a clip whose frames come unevenly."""
    import av  # here, since the benchmarks import this file and need no PyAV for images

    with av.open(str(path), "w", options=container) as file:
        stream = file.add_stream(codec, rate=Fraction(fps).limit_denominator(1001), options=options or {})
        (stream.width, stream.height), stream.pix_fmt = frames[0].size, pixels
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        for place, picture in enumerate(frames):
            frame = av.VideoFrame.from_image(picture)
            if times:
                frame.pts, frame.time_base = round(times[place] * 1000), Fraction(1, 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def turn_clockwise(path):
    """Set an MP4 file's display matrix, as a phone does. The oldest PyAV cannot write one."""
    content = bytearray(path.read_bytes())
    struct.pack_into(">9i", content, content.index(b"tkhd") + 44, 0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30)
    path.write_bytes(content)
    return path


def numbered(count, size=(160, 32)):
    """Frames that show their own number as ten black or white bars, which any codec keeps."""
    bars = (np.arange(count)[:, None] >> np.arange(10) & 1).astype(np.uint8) * 255
    return [Image.fromarray(row[None]).resize(size, Image.Resampling.NEAREST).convert("RGB") for row in bars]


def numbers(clip):
    bars = (np.asarray(frame.convert("L").resize((10, 1), Image.Resampling.BOX))[0] > 127 for frame in clip.frames)
    return [int(row @ (1 << np.arange(10))) for row in bars]


def write_mixed_rows(folder, cell=28, columns=lambda row: {}):
    """Text; a clip; an image; a clip, an image and a list of frames. Also the rows as plain transformers takes them.

    They are for the template `{question}` and `--max_frames 6`. The first clip is too long for that at 2 frames a
    second, so its frames are further apart.
    """
    folder.mkdir(parents=True, exist_ok=True)
    shapes = [(12, (3 * cell, 2 * cell)), (4, (2 * cell, 2 * cell)), (3, (2 * cell, 4 * cell))]
    long, short, listed = ([data.picture(size, 50 * n + i) for i in range(n)] for n, size in shapes)
    write_clip(folder / "long.mp4", long, fps=1, **LOSSLESS)
    write_clip(folder / "short.mkv", short, fps=4, **LOSSLESS)
    image, frames = data.picture((90, 60)), [f"frame{i}.png" for i in range(3)]
    for name, picture in zip(["image.png", *frames], [image, *listed], strict=True):
        picture.save(folder / name)
    records = [
        {"problem": "Text?"},
        {"problem": "A clip?", "video": "long.mp4"},
        {"problem": "An image?", "image": "image.png"},
        {"problem": "Is <video><image> in <video>?", "videos": ["short.mkv", frames], "image": "image.png"},
    ]
    asked = [["Text?"], ["video", "A clip?"], ["image", "An image?"], ["Is ", "video", "image", " in ", "video", "?"]]
    clips = [[], [(long[::2], 2.0)], [], [(short[::2], 0.5), ([*listed, listed[-1]], 0.5)]]
    rows = []
    for pieces, videos in zip(asked, clips, strict=True):
        parts = [{"type": own} if own in ("image", "video") else {"type": "text", "text": own} for own in pieces]
        rows.append({"prompt": [{"role": "user", "content": parts}], "images": [image] * ("image" in pieces)})
        rows[-1]["videos"] = videos
    records = [record | {"solution": f"<answer> {row} </answer>"} | columns(row) for row, record in enumerate(records)]
    return data.write_jsonl(folder / "train.jsonl", records), rows
