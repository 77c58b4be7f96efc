"""Formulas: the quick evaluation beside math-verify, and the process that math-verify runs in."""

import multiprocessing
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from open_r1.cli import main
from open_r1.grading import symbolic
from open_r1.grading.arithmetic import same_value, value_of
from open_r1.grading.verdict import Verdict
from open_r1.rewards import accuracy_reward, builtin, grade
from tests.support import data
from tests.support.evaluations import regraded, results
from tests.support.training import metrics, rollouts

ENDLESS = "|y|+9^{9^{9^9}}"  # the bars leave it to math-verify

formulas = st.recursive(
    st.sampled_from(["1", "2", "3", "4", "12", "0.5", "\\pi ", "x", "y"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(["({}+{})", "({}*{})", "(\\frac{{{}}}{{{}}})", "(\\sqrt{{2}}*{})", "({})^{{2}}"]),
        inner,
        inner,
    ),
    max_leaves=3,
)


@given(formulas, formulas)
def test_values_at_a_point_agree_with_math_verify(one, other):
    for answer, solution in ((one, other), (f"{one}-({other})", f"-{other}+{one}"), (f"2*{one}", f"{one}+{one}")):
        values = (value_of(formula, at=1) for formula in (answer, solution))
        assert same_value(*values) == symbolic.verify(answer, solution)


def test_expressions_need_neither_math_verify_nor_pint_nor_torch():
    program = (
        "import sys, psutil; from open_r1.rewards import accuracy_reward as reward;"
        "answers = ['√12 cm', '9^9^9^9', '1E999999999', '2(y+1)', 'y+9^{9^{9^9}}', '10^{999}'];"
        "assert reward(answers, ['2√3 cm', 4, 4, '2y+2', '2y+2', '0.3333']) == [1, 0, 0, 1, 0, 0];"
        "assert not {'torch', 'sympy', 'pint'} & sys.modules.keys() and not psutil.Process().children()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_endless_check_is_unscored_and_counted_in_any_thread(monkeypatch):
    def check(answer):
        logged = {}
        rewards = accuracy_reward([f"<answer>{answer}</answer>"], ["2|y|+2"], log_metric=logged.__setitem__)
        return rewards, logged["rewards/stopped_ratio"]

    monkeypatch.setattr(symbolic, "CPU_SECONDS", 1.0)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(check, ["2(|y|+1)", ENDLESS, "2|y|+3"])) == [([1], 0), ([None], 1), ([0], 0)]


def test_a_check_that_ran_over_gets_no_advantage_whatever_else_is_paid(checkpoint, tmp_path, monkeypatch):
    verdicts = iter([Verdict("x", False, stopped=True), Verdict("x", True), Verdict("y", False)])
    monkeypatch.setattr(builtin, "grade", lambda text, *row: grade(text, *row) if "…" in text else next(verdicts))
    rows, run = data.write_r1v_file(tmp_path / "data", [[]]), tmp_path / "run"
    given = [f"--model_name_or_path={checkpoint()}", f"--dataset_name={rows}", f"--output_dir={run}"]
    sizes = ["--num_generations=3", "--per_device_train_batch_size=1", "--max_steps=1", "--max_completion_length=6"]
    assert main(["grpo", *given, *sizes, "--logging_steps=1", "--reward_funcs", "accuracy", "format"]) == 0
    stopped, right, wrong = (record["advantage"] for record in rollouts(run))
    assert stopped == 0 and right == pytest.approx(-wrong) and right > 0
    assert metrics(run)[0]["rewards/unscored_ratio"] == pytest.approx(1 / 3)


def test_a_check_that_ran_over_is_outside_an_evaluations_total(tmp_path, monkeypatch):
    monkeypatch.setattr(symbolic, "CPU_SECONDS", 0.5)
    records = [{"completion": f"<answer>{answer}</answer>", "solution": "2|y|+2"} for answer in (ENDLESS, "2|y|+2")]
    summed = results(regraded(tmp_path / "out", records))
    assert [summed[name] for name in ("correct", "total", "unscored", "stopped")] == [1, 1, 1, 1]


def test_time_in_which_a_check_does_not_run_is_not_counted(monkeypatch):
    assert grade("2(|w|+1)", "2|w|+2").correct
    monkeypatch.setattr(symbolic, "CPU_SECONDS", 1.0)
    (worker,) = (child for child in psutil.Process().children() if "popen_loky" in " ".join(child.cmdline()))
    worker.suspend()  # as on a machine that is wholly busy
    threading.Timer(1.5, worker.resume).start()
    assert grade("5(|w|+1)", "5|w|+5").correct


def test_formulas_are_graded_in_a_forked_daemon_too():
    assert grade("2(|z|+1)", "2|z|+2").correct
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(grade, ("3(|z|+1)", "3|z|+3")).correct


@pytest.mark.parametrize("ending", ["pass", f"os.kill(os.getpid(), {signal.SIGKILL})"])
def test_the_process_ends_with_a_script_and_never_runs_it_again(tmp_path, ending):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "import os, psutil; from open_r1.rewards import grade\n"
        "assert grade('2(|z|+1)', '2|z|+2').correct\n"
        f"print(*(child.pid for child in psutil.Process().children()), flush=True); {ending}"
    )
    (line,) = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120).stdout.splitlines()
    time.sleep(0.2)
    left = [process for process in psutil.process_iter(["status"]) if str(process.pid) in line.split()]
    assert line and all(process.info["status"] == psutil.STATUS_ZOMBIE for process in left)
