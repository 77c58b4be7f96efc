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


# What makes a tiny checkpoint's config that of a small model, at a quarter of its width, depth and heads. Heads keep
# their size. By family: changes to the text config, to the vision config, and to the rest.
QUARTERS: dict[str, tuple[dict[str, Any], ...]] = {
    "qwen3_5": (  # the 2B model, with 8 layers and not 6, so that three in four are delta nets
        {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "vocab_size": 15_520}
        | {"layer_types": [*["linear_attention"] * 3, "full_attention"] * 2, "full_attention_interval": 4}
        | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 256}
        | {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
        | {"rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}},
        {"hidden_size": 256, "intermediate_size": 1024, "depth": 6, "num_heads": 4, "out_hidden_size": 512}
        | {"num_position_embeddings": 2304},
        {},
    ),
    "gemma3": (  # the 4B model
        {"hidden_size": 640, "intermediate_size": 2560, "num_hidden_layers": 8, "vocab_size": 16_388}
        | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 256, "query_pre_attn_scalar": 256}
        | {"sliding_window": 1024, "sliding_window_pattern": 6},
        {"hidden_size": 288, "intermediate_size": 1076, "num_hidden_layers": 7, "num_attention_heads": 4}
        | {"image_size": 896, "patch_size": 14},
        {"mm_tokens_per_image": 256},
    ),
}


def qwen2_5_vl(size: str, **token_ids: Any) -> Qwen2_5_VLConfig:
    """The shape of the 3B, 7B or 32B model."""
    width, mlp_width, layers, heads, key_heads, vocabulary, tower_mlp_width = {
        "3B": (2048, 11008, 36, 16, 2, QWEN_VOCABULARY, 3420),
        "7B": (3584, 18944, 28, 28, 4, 152_064, 3420),
        "32B": (5120, 27648, 64, 40, 8, 152_064, 3456),
    }[size]
    text = {"hidden_size": width, "intermediate_size": mlp_width, "num_hidden_layers": layers, "vocab_size": vocabulary}
    text |= {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
    text |= {"bos_token_id": None, "eos_token_id": token_ids.pop("eos_token_id", None)}
    vision = {"hidden_size": 1280, "intermediate_size": tower_mlp_width, "out_hidden_size": width}
    return Qwen2_5_VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=size == "3B", **token_ids)
