"""The peak memory of a step as its prompts grow in number, or one of them in length: `python -m benchmarks.memory`."""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

from datasets import Dataset
from transformers import AutoModelForImageTextToText

from benchmarks.measure import varied_reward
from benchmarks.models import QWEN_VOCABULARY, deep_and_narrow
from benchmarks.processes import describe_machine, in_own_process
from benchmarks.tables import markdown
from benchmarks.workloads import DEVICE, QUESTION
from open_r1.runs.meter import peak_bytes
from open_r1.trainer import GRPOConfig, GRPOTrainer
from tests.support.data import chat, picture
from tests.support.processors import qwen_processor, qwen_token_ids

# The prompts in a step, the size of each one's image, and the tokens of one long prompt
CASES = {
    "24 prompts": (24, None, 0),
    "240 prompts": (240, None, 0),
    "24 with an image": (24, (784, 504), 0),
    "240 with an image": (240, (784, 504), 0),
    "50 prompts": (50, None, 0),
    "50, one of them of 2,000 tokens": (50, None, 2000),
}


def save_model(folder: Path) -> None:
    """Two narrow layers, so that what the sampler holds shows."""
    processor = qwen_processor(vocab_size=QWEN_VOCABULARY)
    token_ids = qwen_token_ids(processor.tokenizer) | {"eos_token_id": processor.tokenizer.eos_token_id}
    config = deep_and_narrow(QWEN_VOCABULARY, **token_ids)
    config.text_config.update({"num_hidden_layers": 2, "layer_types": config.text_config.layer_types[:2]})
    config.vision_config.depth = 1
    for part in (AutoModelForImageTextToText.from_config(config), processor):
        part.save_pretrained(folder)


def measure(model: str, prompts: int, image_size: tuple[int, int] | None, long_prompt: int) -> int:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        questions = ["x" * long_prompt or QUESTION, *[QUESTION] * (prompts - 1)]
        rows = [{"prompt": chat(question, int(image_size is not None))} for question in questions]
        for seed, row in enumerate(rows if image_size else ()):
            row["image"] = f"{folder}/{seed}.png"
            picture(image_size, seed).save(row["image"], compress_level=1)
        settings = {"num_generations": 4, "max_completion_length": 32, "per_device_train_batch_size": 1, "beta": 0.0}
        settings |= {"max_steps": 1, "save_strategy": "no", "bf16": False, "use_cpu": DEVICE.type == "cpu"}
        args = GRPOConfig(f"{folder}/run", gradient_accumulation_steps=prompts, disable_tqdm=True, **settings)
        GRPOTrainer(model, [varied_reward], args, Dataset.from_list(rows)).train()
    return peak_bytes(DEVICE)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as model:
        save_model(Path(model))
        rows = [[name, f"{in_own_process(measure, model, *case) / 1e9:.2f} GB"] for name, case in CASES.items()]
    print(f"{describe_machine()}\n\n{markdown([['a step of', 'peak memory'], *rows])}")


if __name__ == "__main__":
    main()
