"""The algorithm: from graded completions to a loss. Start at `step.py`, or at docs/algorithm.md."""
