"""Tokenizers of bytes, chat templates, and Qwen's processors."""

import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

QWEN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
QWEN_TOKENS += ["<|image_pad|>", "<|video_pad|>"]


def parts_template(image, video="<video>"):
    """The content of the message `m`."""
    return (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' or 'image' in part %}" + image + "{% elif part.type == 'video' %}"
        "" + video + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}"
    )


def chat_template(image, end, video="<video>"):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n" + parts_template(image, video) + end + "\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


QWEN_TEMPLATE = chat_template(
    "<|vision_start|><|image_pad|><|vision_end|>", "<|im_end|>", "<|vision_start|><|video_pad|><|vision_end|>"
)
# Without the line break after a chat's last end token, which TRL trains on and we do not.
QWEN_TEMPLATE_TO_THE_END = QWEN_TEMPLATE.replace(
    "<|im_end|>\n", "<|im_end|>{% if not loop.last or add_generation_prompt %}{{ '\\n' }}{% endif %}"
)


def byte_tokenizer(special_tokens, vocab_size=256, first=(), **roles):
    """Any tokens that come `first`, one for each byte, then fillers up to `vocab_size`, then the special tokens."""
    entries = [*first] + sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"w{i}" for i in range(vocab_size - 256)]
    backend = Tokenizer(models.BPE({entry: i for i, entry in enumerate(entries)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special_tokens)
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=special_tokens[0], eos_token=special_tokens[2], **roles
    )


def qwen_processor(family="qwen2_vl", vocab_size=263):
    tokenizer = byte_tokenizer(QWEN_TOKENS, vocab_size - len(QWEN_TOKENS))
    is_third = family.startswith("qwen3")
    images = tf.Qwen2VLImageProcessor(
        patch_size=16 if is_third else 14, size={"shortest_edge": 56 * 56, "longest_edge": 12845056}
    )
    videos = tf.Qwen3VLVideoProcessor() if is_third else tf.Qwen2VLVideoProcessor()
    kind = tf.Qwen3VLProcessor if is_third else tf.Qwen2VLProcessor if family == "qwen2_vl" else tf.Qwen2_5_VLProcessor
    return kind(image_processor=images, tokenizer=tokenizer, video_processor=videos, chat_template=QWEN_TEMPLATE)


def qwen_token_ids(tokenizer):
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    return {f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{token}|>") for name, token in names.items()}
