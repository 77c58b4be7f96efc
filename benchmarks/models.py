"""The shapes of the benchmarks' random models. Needs only transformers."""

from typing import Any

from transformers import Qwen2_5_VLConfig, Qwen2VLConfig

QWEN_VOCABULARY = 151_936


def qwen2_vl(scale: int, vocabulary: int | None = None, **token_ids: Any) -> Qwen2VLConfig:
    """Qwen2-VL-2B at 1, or its proportions at a quarter of its width and depth at 4."""
    is_real = scale == 1
    text = {
        "vocab_size": vocabulary or QWEN_VOCABULARY // scale**2,
        "hidden_size": 1536 // scale,
        "num_hidden_layers": 28 // scale,
        "intermediate_size": 8960 // scale,
        "num_attention_heads": 12 if is_real else 6,
        "num_key_value_heads": 2 if is_real else 1,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e6,
            "mrope_section": [16, 24, 24] if is_real else [8, 12, 12],
        },
        "bos_token_id": None,
        "eos_token_id": token_ids.pop("eos_token_id", None),
    }
    vision = {"embed_dim": 1280 // scale, "depth": 32 // scale, "num_heads": 16 // scale, "hidden_size": 1536 // scale}
    return Qwen2VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True, **token_ids)


def deep_and_narrow(vocabulary: int, **token_ids: Any) -> Qwen2VLConfig:
    """Qwen2-VL-2B's depth with almost no arithmetic. Its time goes into launching operations, as on a GPU."""
    config = qwen2_vl(1, vocabulary, **token_ids)
    config.text_config.update({"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4})
    config.text_config.rope_parameters["mrope_section"] = [2, 1, 1]
    config.vision_config.update({"embed_dim": 32, "num_heads": 2, "hidden_size": 32})
    return config


def qwen2_5_vl(size: str) -> Qwen2_5_VLConfig:
    """The shape of the 3B, 7B or 32B model."""
    width, mlp_width, layers, heads, key_heads, vocabulary, tower_mlp_width = {
        "3B": (2048, 11008, 36, 16, 2, QWEN_VOCABULARY, 3420),
        "7B": (3584, 18944, 28, 28, 4, 152_064, 3420),
        "32B": (5120, 27648, 64, 40, 8, 152_064, 3456),
    }[size]
    text = {"hidden_size": width, "intermediate_size": mlp_width, "num_hidden_layers": layers, "vocab_size": vocabulary}
    text |= {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    vision = {"hidden_size": 1280, "intermediate_size": tower_mlp_width, "out_hidden_size": width}
    return Qwen2_5_VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=size == "3B")
