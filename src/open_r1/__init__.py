"""GRPO for vision-language models that computes each prompt once."""
