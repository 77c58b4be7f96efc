"""Sampling completions. Needs only torch and transformers."""
