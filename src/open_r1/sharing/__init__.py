"""Log-probs of several completions from one pass over their prompt. Needs only torch and transformers."""
