import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from open_r1.errors import UsageError
from open_r1.rewards import accuracy_reward, format_reward
from open_r1.rewards.lookup import find_rewards
from tests.support.data import SHARED_DATA, needs_shared_data, read_jsonl

fragments = st.sampled_from(
    ["<think>", "</think>", "<answer>", "</answer>", "\\boxed{", "}", "3", "√", "\\frac", "/", "\n"]
)
noise = st.lists(fragments | st.text(max_size=4), max_size=12).map("".join)


@pytest.mark.parametrize(
    ("completion", "solution", "reward"),
    [
        ("<answer>3</answer>", "3", 1),
        ("<answer>3</answer>", 3, 1),
        ("<answer>0</answer>", 0, 1),
        ("<answer>3</answer>", 3.0, 1),
        ("<think>maybe 4</think>\n<answer>\n3\n</answer>", "<answer> 3 </answer>", 1),
        (" 7.", "7", 1),
        ("There are 3 red cubes in one row.", "3", 1),
        ("There are seven cubes in the picture.", "7", 1),
        ("So it is \\boxed{\\frac{1}{2}}.", "0.5", 1),
        ("<answer>x = 55^\\circ</answer>", "55°", 1),
        ("<answer>12 cm</answer>", "12", 1),
        ("<answer>\\sqrt{12}</answer>", "2√{3}", 1),
        ("<answer>(B)</answer>", "B", 1),
        ("<answer>Yes.</answer>", "yes", 1),
        ("<answer>2</answer>", "2√{3}", 0),
        ("<answer>13</answer>", "3", 0),
        ("<answer>-3</answer>", "3", 0),
        ("<answer>3 or 4</answer>", "3", 0),
        ("<answer>3</answer><answer>4</answer>", "3", 0),
        ("<answer>x=4 or x=3</answer>", "3", 0),
        ("<answer>a=1, b=2, c=3</answer>", "3", 0),
        ("<answer>x != 3</answer>", "3", 0),
        ("<answer>\\boxed{1} \\boxed{3}</answer>", "3", 0),
        ("<answer>3x</answer>", "3", 0),
        ("<answer>3²</answer>", "3", 0),
        ("<answer>three hundred</answer>", "3", 0),
        ("<answer></answer>", "3", 0),
        ("<answer>3", "3", 0),
        ("<think>3</think>", "3", 0),
        ("<answer>9^{9^{9^9}}</answer>", "√2", 0),
    ],
)
def test_accuracy(completion, solution, reward):
    assert accuracy_reward(completions=[completion], solution=[solution]) == [reward]
    assert accuracy_reward(completions=[[{"role": "assistant", "content": completion}]], solution=[solution]) == [
        reward
    ]


def test_a_row_without_a_solution_is_not_graded():
    assert accuracy_reward(completions=["None"], solution=[None]) == [None]


def test_formulas_are_graded_off_the_main_thread():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(accuracy_reward, ["<answer>\\sqrt{20}</answer>"], ["2√5"]).result() == [1]


@given(st.integers(-(10**9), 10**9), st.integers(-(10**9), 10**9))
def test_integers_are_right_only_when_equal(answer, other):
    assert accuracy_reward([f"<answer>{answer}</answer>"] * 2, [answer, other]) == [1, answer == other]


@given(noise, noise)
def test_any_text_gets_a_verdict(completion, solution):
    assert {*accuracy_reward([completion], [solution]), *format_reward([completion])} <= {0.0, 1.0}


@pytest.mark.parametrize(
    ("completion", "reward"),
    [
        ("<think>a</think><answer>b</answer>", 1),
        (" <think>a\nb < c</think>\n\n<answer>\nb\n</answer>\n", 1),
        ("<think>a</think><answer>b</answer> so", 0),
        ("<think>a</think> so <answer>b</answer>", 0),
        ("<think>a</think><answer>b</answer><answer>b</answer>", 0),
        ("<think>a</think><answer>b", 0),
        ("<answer>b</answer>", 0),
    ],
)
def test_format(completion, reward):
    assert format_reward(completions=[completion]) == [reward]


@needs_shared_data
def test_the_labelled_format_cases():
    cases = read_jsonl(SHARED_DATA / "grading" / "format_cases.jsonl")
    assert format_reward([case["completion"] for case in cases]) == [case["ok"] for case in cases]


def test_rewards_do_not_import_torch():
    subprocess.run([sys.executable, "-c", "import sys, open_r1.rewards; assert 'torch' not in sys.modules"], check=True)


def test_rewards_load_by_name_from_a_file_and_from_a_module(tmp_path):
    (tmp_path / "mine.py").write_text("def seven(**columns):\n    return [7]\n")
    built_in, from_file, from_module = find_rewards(
        ["format", f"{tmp_path}/mine.py:seven", "open_r1.rewards:accuracy_reward"]
    )
    assert (built_in, from_file(), from_module) == (format_reward, [7], accuracy_reward)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("acuracy", "Did you mean accuracy"),
        ("absent.py:reward", "absent.py does not exist"),
        ("absent.module:reward", "cannot import absent.module"),
        ("open_r1.rewards:formatreward", "Did you mean format_reward"),
    ],
)
def test_an_unknown_reward_is_named(name, message):
    with pytest.raises(UsageError, match=message):
        find_rewards([name])
