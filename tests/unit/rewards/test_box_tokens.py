"""GLM-V's box tokens mark the answer for the rewards of boxes and points."""

import pytest

from open_r1.grading.grounding import box_score, point_score


@pytest.mark.parametrize(
    ("score", "text", "expected"),
    [
        (box_score, "It is {[1, 2, 30, 40]}, next to another thing at [50, 50, 90, 90].", 1),
        (box_score, "It is {[50, 50, 90, 90]}, next to another thing at [1, 2, 30, 40].", 0),
        (box_score, "It is {[50, 50, 90, 90]} or {[1, 2, 30, 40]}.", 0),
        (point_score, "It is at {(5, 5)}, and not at (70, 70).", 1),
        (point_score, "It is at {(70, 70)} or {(5, 5)}.", 0),
    ],
)
def test_only_what_the_tokens_hold_is_scored(score, text, expected):
    completion = text.replace("{", "<|begin_of_box|>").replace("}", "<|end_of_box|>")
    assert score(completion, [1, 2, 30, 40], None) == expected
