"""The step benchmark's workloads."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForImageTextToText, Gemma3ImageProcessor, Gemma3Processor

from benchmarks.models import QUARTERS, QWEN_VOCABULARY, deep_and_narrow, qwen2_5_vl, qwen2_vl
from benchmarks.tools import CALLS, levels, teach_tools
from open_r1.runs.saved_model import find_checkpoint
from tests.support.data import chat, picture
from tests.support.processors import QWEN_TEMPLATE_TO_THE_END, qwen_processor, qwen_token_ids
from tests.support.published import PUBLISHED
from tests.support.training import perturb
from tests.support.videos import write_clip

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIDES = ("trl", "trl-vllm", "unshared", "ours")
WITHOUT_VLLM = ("trl", "unshared", "ours")
VOCABULARY = 9504
TEACHER = "teacher"  # a folder inside the model's
_VOCABULARIES = {"small": VOCABULARY, "deep": 1024}
# The tokenizer has one token to a byte. This makes about as many text tokens as Qwen's does of a CLEVR prompt.
QUESTION = "How many items are there?"


@dataclass(frozen=True)
class Workload:
    image_size: tuple[int, int]
    completion_tokens: int  # the most, if `mean_length` is set
    group_size: int = 8
    prompts: int = 1  # in a step, each in a micro-batch of its own
    mean_length: int | None = None  # each token ends a completion with a chance of one in this many
    checkpointing: bool = False
    model: str = "small"  # small, deep, wide-vocabulary, 2b, 3b, 7b, smolvlm, qwen3_5 or gemma3
    logit_mini_batch: int = 0
    sides: tuple[str, ...] = SIDES
    is_dpo: bool = False  # with a group of 2: a chosen and a rejected reply
    is_distillation: bool = False  # from a second copy of the model, with other weights
    frames: int = 0  # of a video, in place of the image
    lora: bool = False
    decoding: str = "auto"
    threads: int | None = None
    turns: int = 1  # with a crop between them, each of `completion_tokens // turns`
    keep_images: int | None = None  # with a new screen of `image_size` before each turn, in the place of tools
    long_image_size: tuple[int, int] | None = None  # of one prompt in eight

    @property
    def calls_tools(self) -> bool:
        return self.turns > 1 and not self.keep_images

    def image_sizes(self) -> list[tuple[int, int]]:
        """Those of a step's prompts."""
        return [
            self.long_image_size if self.long_image_size and i % 8 == 0 else self.image_size
            for i in range(self.prompts)
        ]

    def prompt_tokens(self, model: str) -> int:
        return find_checkpoint(model).encoder().length(chat(QUESTION, 1), [self.image_size])

    def dataset(self, steps: int, folder: Path) -> Dataset:
        """The first step only warms up, so its images are small."""
        sizes = [(56, 56)] * self.prompts + self.image_sizes() * (steps - 1)
        if self.keep_images:
            return levels(steps, self.turns)
        if self.frames:
            return Dataset.from_list([video_row(folder, size, self.frames, seed) for seed, size in enumerate(sizes)])
        row = {"prompt": chat(QUESTION, 1)}
        for side in ("chosen", "rejected") if self.is_dpo else ():
            text = side[0] * (self.completion_tokens - 1)
            row[side] = [{"role": "assistant", "content": [{"type": "text", "text": text}]}]
        return Dataset.from_list([row | {"image": picture(size, seed)} for seed, size in enumerate(sizes)])


def video_row(folder: Path, size: tuple[int, int], frames: int, seed: int) -> dict[str, Any]:
    """An H.264 file at 24 frames a second, of which the default 2 a second make `frames`."""
    scene = picture((size[0] // 8, size[1] // 8), seed).resize(size)
    file = write_clip(folder / f"{seed}.mp4", [scene.rotate(turn) for turn in range(12 * frames)], fps=24)
    return {"prompt": chat(QUESTION, 0), "video": str(file)}


_CLEVR = Workload((480, 320), 64)
_VOCABULARY = replace(_CLEVR, model="wide-vocabulary")
_HOST = Workload((56, 56), 128, model="deep", decoding="graph", threads=1)
# Unshared, each turn is a sample of its own, with its whole context. Stock TRL has no window.
_AGENT = Workload((224, 224), 20 * 32, turns=20, keep_images=2, sides=("unshared", "ours"))
MAIN = {
    "clevr": _CLEVR,
    "large": Workload((784, 504), 64),
    "geoqa": Workload((252, 168), 224),
    "long": Workload((1400, 1148), 32),
    "host": _HOST,
}
VARIANTS = {
    **{f"G={size}": replace(_CLEVR, group_size=size) for size in (4, 16, 64)},
    "uneven": replace(MAIN["geoqa"], prompts=2, mean_length=64),
    "checkpointing": replace(_CLEVR, checkpointing=True),
    "smolvlm": Workload((480, 320), 32, model="smolvlm"),
    "vocabulary": _VOCABULARY,
    **{f"logits={size}": replace(_VOCABULARY, logit_mini_batch=size, sides=("ours",)) for size in (4, 1)},
}
WORKLOADS = {
    **MAIN,
    **VARIANTS,
    "tail": Workload((252, 168), 512, prompts=16, mean_length=100, long_image_size=(784, 504)),
    "host-lora": replace(_HOST, lora=True),
    "tools": replace(MAIN["large"], completion_tokens=63, turns=3, sides=WITHOUT_VLLM),
    "agent": _AGENT,
    "agent-40": replace(_AGENT, completion_tokens=40 * 32, turns=40, sides=("ours",)),
    "qwen3.5-clevr": replace(_CLEVR, model="qwen3_5"),
    "qwen3.5-large": replace(MAIN["large"], model="qwen3_5"),
    "gemma3-clevr": replace(_CLEVR, model="gemma3"),
    "dpo": replace(_CLEVR, group_size=2, is_dpo=True, sides=WITHOUT_VLLM),
    "distill": replace(_CLEVR, group_size=4, is_distillation=True, sides=WITHOUT_VLLM),
    "video": Workload((308, 224), 64, frames=16, sides=("unshared", "ours")),  # TRL's trainer takes no video
}


def save_model(folder: Path, workload: Workload) -> None:
    if workload.model == "smolvlm":  # one tile of 512×512 for each image
        checkpoint = find_checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct")
        model, processor = checkpoint.load(dtype="float32"), checkpoint.encoder(max_pixels=512 * 512).processor
    elif workload.model in QUARTERS:
        model, processor = _quarter_of(workload.model)
    else:
        vocabulary = _VOCABULARIES.get(workload.model, QWEN_VOCABULARY)
        processor = qwen_processor(vocab_size=vocabulary - len(CALLS) * workload.calls_tools)
        processor.chat_template = QWEN_TEMPLATE_TO_THE_END
        if workload.calls_tools:
            teach_tools(processor)
        token_ids = qwen_token_ids(processor.tokenizer) | {"eos_token_id": processor.tokenizer.eos_token_id}
        if workload.model == "deep":
            config = deep_and_narrow(vocabulary, **token_ids)
        elif workload.model in ("3b", "7b"):
            config = qwen2_5_vl(workload.model.upper(), **token_ids)
        else:
            config = qwen2_vl(1 if workload.model == "2b" else 4, vocabulary, **token_ids)
        torch.manual_seed(0)
        with DEVICE:  # a CPU takes a minute to draw the real size's weights
            model = AutoModelForImageTextToText.from_config(config, dtype=weights_dtype(workload))
        if workload.mean_length:  # a random model is nearly uniform
            model.generation_config.eos_token_id = list(range(256, 256 + vocabulary // workload.mean_length))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if workload.is_distillation:
        perturb(model, scale=0.5)
        for part in (model, processor):
            part.save_pretrained(folder / TEACHER)


def _quarter_of(family: str) -> tuple[Any, Any]:
    (config, processor), (text, vision, rest) = PUBLISHED[family](family, head_size=8), QUARTERS[family]
    config |= rest | {"text_config": config["text_config"] | text, "vision_config": config["vision_config"] | vision}
    if family == "gemma3":
        images = Gemma3ImageProcessor(size=dict.fromkeys(["height", "width"], vision["image_size"]))
        processor = Gemma3Processor(images, processor.tokenizer, processor.chat_template, rest["mm_tokens_per_image"])
    processor.tokenizer.add_tokens([f"w{i}" for i in range(text["vocab_size"] - len(processor.tokenizer))])
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(AutoConfig.for_model(**config)), processor


def weights_dtype(workload: Workload) -> str:
    return "bfloat16" if workload.model in ("2b", "3b", "7b") else "float32"
