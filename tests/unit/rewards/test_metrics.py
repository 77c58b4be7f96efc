"""The benchmarks' own metrics, several boxes, points, and other trainers' `compute_score`."""

import asyncio
import itertools
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from open_r1 import rewards
from open_r1.grading.grounding import Box, intersection_over_union
from open_r1.rewards.compute_score import with_trl_signature
from open_r1.rewards.lookup import find_rewards


def paid(reward, answer, solution, **columns):
    (value,) = reward([f"<think>{solution}</think><answer>{answer}</answer>"], [solution], **columns)
    return value


@pytest.mark.parametrize(("reward", "published"), [(rewards.anls_reward, 0.475), (rewards.relaxed_reward, 0.625)])
def test_the_example_in_pix2structs_tests_gets_its_published_scores(reward, published):
    answers = ["abc", "abc", "Abc", "100%", "100%", "100%", "100%", "Don't"]
    targets = ["abc", "Abc", "abc", "96%", "94%", "0.96", "0.94", "Won't"]
    assert statistics.fmean(reward(answers, targets)) == pytest.approx(published)


@pytest.mark.parametrize(
    ("answer", "solution", "reward"),
    [
        ("105", 100, 1),
        ("105.1", 100, 0),
        ("-95", -100, 1),
        ("0.001", 0, 0),
        ("0", 0, 1),
        ("nan", "5", 0),
        ("5 or 6", 5, 0),
    ],
)
def test_relaxed_accuracy_allows_five_percent(answer, solution, reward):
    assert paid(rewards.relaxed_reward, answer, solution) == reward


def test_anls_takes_the_nearest_accepted_answer_and_nothing_from_half_on():
    assert paid(rewards.anls_reward, "CocaCola", ["Coca Cola Company", "Coca Cola"]) == pytest.approx(8 / 9)
    assert paid(rewards.anls_reward, "abxy", "abcd") == 0


@pytest.mark.parametrize(("votes", "accuracy"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_vqa_accuracy_by_how_many_of_ten_people_agree(votes, accuracy):
    people = ["2 dogs"] * votes + ["cat"] * (10 - votes)
    assert paid(rewards.vqa_reward, "The two dogs.", people) == pytest.approx(accuracy)
    assert paid(rewards.vqa_reward, "2 dogs", [{"answer": own} for own in people]) == pytest.approx(accuracy)


@pytest.mark.parametrize(
    ("answer", "solution", "reward"),
    [
        ("dont know", "don't know", 1),
        ("1,000", "1000", 1),
        ("t-shirt", "t shirt", 1),
        ("15", "1.5", 0),
        ("red", ["red", "pink"], 1),
    ],
)
def test_vqa_normalises_both_sides(answer, solution, reward):
    assert paid(rewards.vqa_reward, answer, solution) == reward


@pytest.mark.parametrize("name", ["relaxed", "anls", "vqa"])
def test_a_metric_reads_boxes_and_not_thinking(name):
    (reward,) = find_rewards([name])
    assert reward(["<think>a</think> So \\boxed{7}.", "<think>7", "7", "7"], ["7", "7", "7", None]) == [1, 0, 1, None]


def test_boxed_format():
    completions = [
        "<think>a</think> So \\boxed{1}.",
        "\\boxed{1}",
        "<think>\\boxed{1}</think>",
        "<think>a</think>\\boxed{}",
    ]
    assert rewards.boxed_format_reward(completions) == [1, 0, 0, 0]


LEFT, RIGHT = [0, 0, 10, 10], [10, 0, 20, 10]


@pytest.mark.parametrize(
    ("answer", "solution", "reward"),
    [
        ([RIGHT, LEFT], [{"bbox_2d": LEFT}, {"bbox_2d": RIGHT}], 1),
        ([LEFT], [LEFT, RIGHT], 0.5),
        ([LEFT, RIGHT], LEFT, 0.5),
        ([LEFT, LEFT], [LEFT, RIGHT], 0.5),
        (
            [{"box": LEFT, "label": "cat"}, {"box": RIGHT, "label": "cat"}],
            [{"box": LEFT, "label": "Cat"}, {"box": RIGHT, "label": "dog"}],
            0.5,
        ),
        ("[]", [], 1),
        ("None", "[]", 1),
        ("I am not sure", [], 0),
        ("", [], 0),
        (LEFT, [], 0),
        ("[]", LEFT, 0),
    ],
)
def test_several_boxes_or_none(answer, solution, reward):
    assert paid(rewards.iou_reward, answer, solution) == reward


def test_untagged_text_answers_with_its_last_list_of_boxes():
    completion = f"First I tried [2, 2, 3, 3], and then {[{'bbox': LEFT, 'label': 'half'}, {'bbox': RIGHT}]}."
    assert rewards.iou_reward([completion], [[LEFT, RIGHT]]) == [1]


spans = st.lists(st.integers(0, 8), min_size=2, max_size=2, unique=True).map(sorted)
box_lists = st.lists(
    st.builds(lambda x, y: (x[0], y[0], x[1], y[1]), spans, spans), min_size=1, max_size=4, unique=True
)


@given(box_lists, box_lists)
def test_boxes_get_the_best_of_all_matchings(answers, targets):
    fewer, more = sorted((answers, targets), key=len)
    sums = [
        sum(intersection_over_union(Box(*one), Box(*other)) for one, other in zip(fewer, order, strict=False))
        for order in itertools.permutations(more)
    ]
    assert paid(rewards.iou_reward, answers, targets) == pytest.approx(max(sums) / len(more))


SIZES = {"original_image_sizes": [[(400, 200)]], "seen_image_sizes": [[(40, 20)]]}


def test_either_box_may_be_from_0_to_1():
    assert paid(rewards.iou_reward, [0.25, 0.5, 0.5, 1], [100, 100, 200, 200], **SIZES) == 1
    assert paid(rewards.iou_1000_reward, [250, 500, 500, 1000], [0.25, 0.5, 0.5, 1], **SIZES) == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "inside", "outside"),
    [
        ("point", "(15, 15)", "(150, 150)"),
        ("point_1000", "[400, 700]", "[150, 150]"),
        ("point_unscaled", "[150, 150]", "[15, 15]"),
    ],
)
def test_a_point_in_a_box(name, inside, outside):
    answers = [inside, outside, f"{outside} or {inside}", "[100, 100, 200, 200]"]
    assert [paid(*find_rewards([name]), own, [100, 100, 200, 200], **SIZES) for own in answers] == [1, 0, 0, 0]


def of_verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": (solution_str == ground_truth) * extra_info["worth"], "acc": data_source == "sums", "pred": "x"}


async def of_verl_async(data_source, solution_str, ground_truth, extra_info=None, **options):
    return of_verl(data_source, solution_str, ground_truth, extra_info)


def of_verls_geo3k(predict_str, ground_truth, use_boxed=True):
    return 2.0 * (predict_str == ground_truth)


def of_easyr1(reward_input, format_weight=0.1):
    return {
        "overall": (reward_input["response"] == reward_input["ground_truth"]) * reward_input["response_length"],
        "acc": 1,
    }


def of_easyr1_in_batches(reward_inputs, format_weight=0.1):
    return list(map(of_easyr1, reward_inputs))


def of_an_older_easyr1(predicts, ground_truths):
    return [{"overall": 2 * (one == other)} for one, other in zip(predicts, ground_truths, strict=True)]


@pytest.mark.parametrize(
    "function", [of_verl, of_verl_async, of_verls_geo3k, of_easyr1, of_easyr1_in_batches, of_an_older_easyr1]
)
def test_a_compute_score_function_is_a_reward(function):
    logged = {}
    columns = {"solution": [4, "5"], "data_source": ["sums"] * 2, "extra_info": [{"worth": 2}] * 2}
    (reward,) = find_rewards([f"tests.unit.rewards.test_metrics:{function.__name__}"])
    values = reward(
        completions=[[{"role": "assistant", "content": "4"}]] * 2,
        completion_ids=[[1, 2]] * 2,
        log_metric=logged.__setitem__,
        **columns,
    )
    assert (asyncio.run(values) if asyncio.iscoroutine(values) else values) == [2, 0]
    has_parts = function not in (of_verls_geo3k, of_an_older_easyr1)
    assert logged == ({f"reward_parts/{function.__name__}/acc": 1} if has_parts else {})


def test_a_trl_reward_that_reads_columns_of_those_names_is_left_alone():
    def reward(completions, response, ground_truth, **columns):
        return [0.0] * len(completions)

    assert with_trl_signature(reward) is reward
