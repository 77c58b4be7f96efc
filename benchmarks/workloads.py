"""The benchmark's model and its workloads."""

from dataclasses import dataclass
from pathlib import Path

import torch
from datasets import Dataset
from transformers import Qwen2VLConfig, Qwen2VLForConditionalGeneration

from tests.support.checkpoints import qwen_processor, qwen_token_ids
from tests.support.data import chat, picture

VOCABULARY = 9504
GROUP_SIZE = 8
# The tokenizer has one token to a byte. This makes about as many text tokens as Qwen's does of a CLEVR prompt.
QUESTION = "How many items are there?"


@dataclass(frozen=True)
class Workload:
    image_size: tuple[int, int]
    completion_tokens: int

    def dataset(self, rows: int) -> Dataset:
        return Dataset.from_list(
            [{"prompt": chat(QUESTION, 1), "image": picture(self.image_size, seed=row)} for row in range(rows)]
        )


WORKLOADS = {
    "clevr": Workload((480, 320), 64),
    "large": Workload((784, 504), 64),
    "geoqa": Workload((252, 168), 224),
}


def save_model(folder: Path) -> None:
    """A random Qwen2-VL with the 2B model's proportions, at a quarter of its width and depth."""
    processor = qwen_processor(vocab_size=VOCABULARY)
    text = {
        "vocab_size": VOCABULARY,
        "hidden_size": 384,
        "num_hidden_layers": 7,
        "intermediate_size": 2240,
        "num_attention_heads": 6,
        "num_key_value_heads": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]},
        "bos_token_id": None,
        "eos_token_id": processor.tokenizer.eos_token_id,
    }
    vision = {"embed_dim": 320, "depth": 8, "num_heads": 4, "hidden_size": 384}
    token_ids = qwen_token_ids(processor.tokenizer)
    config = Qwen2VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True, **token_ids)
    torch.manual_seed(0)
    Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    processor.save_pretrained(folder)
