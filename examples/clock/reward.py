"""Partial credit for reading a clock."""

import re

from open_r1.rewards import completion_text

DIAL = 12 * 60  # minutes


def clock_reward(completions: list, minutes: list[int], **columns: object) -> list[float]:
    """1 for the exact time, falling to 0 at an hour off. `minutes` is a column of the data."""
    return [_credit(completion_text(completion), shown) for completion, shown in zip(completions, minutes, strict=True)]


def _credit(text: str, shown: int) -> float:
    times = re.findall(r"<answer>\s*(\d\d?):([0-5]\d)\s*</answer>", text)
    if len(times) != 1:  # several guesses earn nothing
        return 0.0
    ahead = (int(times[0][0]) * 60 + int(times[0][1]) - shown) % DIAL
    return max(1 - min(ahead, DIAL - ahead) / 60, 0.0)
