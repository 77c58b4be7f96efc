"""The docs' commands, on tiny models and made-up rows; and their links and flags."""

import argparse
import functools
import json
import re
import runpy
import subprocess
from pathlib import Path

import pytest

from open_r1.cli import COMMANDS, main
from open_r1.tools import ToolContext
from open_r1.tools.functions import Tool
from tests.support import data
from tests.support.docs import blocks, commands
from tests.support.launching import environment_with, free_port, needs_deepspeed
from tests.support.runs import write_run
from tests.support.training import make_trainer, rollouts, train
from tests.support.videos import write_mixed_rows

PAGES = [data.ROOT / "README.md", data.ROOT / "CHANGELOG.md", *sorted((data.ROOT / "docs").glob("*.md"))]
PAGES += [data.ROOT / folder / "README.md" for folder in ("benchmarks", "tests")]
TUTORIAL = data.ROOT / "docs" / "tutorial.md"
BENCHMARKS = data.ROOT / "docs" / "benchmarks.md"  # whose commands test_benchmarks.py runs
TRAINERS = ("grpo", "sft", "dpo", "reward-model", "ppo", "distill")
FAMILY_OF = {
    "Qwen/Qwen2-VL": "qwen2_vl",
    "Qwen/Qwen2.5-VL": "qwen2_5_vl",
    "llava-hf/": "llava",
    "HuggingFaceTB/": "llama",
}
# Of other programs, and of the trainers that users move from.
OTHERS_FLAGS = "scale nproc_per_node no-build-isolation no-deps index-url nodes gpus-per-node "
OTHERS_FLAGS += "workloads steps seconds save rounds sides table max_seconds "
OTHERS_FLAGS += (
    "reward_method prompts shutdown-timeout model model_args with-lmms-eval mathvista mmmu images rows one_tile"
)


@pytest.fixture
def tiny(checkpoint, tmp_path, monkeypatch):
    """Goes to a folder that has the files that the docs name. Returns what makes a command small."""
    for name in ("examples", "local_scripts", "src"):
        (tmp_path / name).symlink_to(data.ROOT / name)
    write_mixed_rows(tmp_path)
    (tmp_path / "train.jsonl").rename(tmp_path / "clips.jsonl")
    data.write_r1v_file(tmp_path, data.MIXED_SIZES * 2, lambda row: {"chosen": "yes", "rejected": "no"})
    for name in ("test", "answers", "pairs"):
        (tmp_path / f"{name}.jsonl").symlink_to("train.jsonl")
    (tmp_path / "0.png").symlink_to("0-0.png")
    monkeypatch.chdir(tmp_path)

    def model_for(name):
        family = next((own for start, own in FAMILY_OF.items() if name.startswith(start)), None)
        return checkpoint(family or "qwen2_vl") if family or name == "M" else name

    def small(command, flags):
        flags = [model_for(word).replace("leonardPKU/clevr_cogen_a_train", "train.jsonl") for word in flags]
        flags = [word.replace("checkpoint-500", "checkpoint-1") for word in flags]
        if command == "filter":  # a random model solves no row
            flags.append("--min_pass_rate=0")
        if "--config" in flags:
            config = Path(flags[flags.index("--config") + 1]).read_text()
            named = re.search("model_name_or_path: (.*)", config)[1]
            flags += ["--dataset_name=train.jsonl"] * ("leonardPKU/" in config)
            flags.append(f"--model_name_or_path={model_for(named)}")
        if "--help" not in flags:
            flags += ["--max_steps=1"] * (command in TRAINERS)
            flags += ["--max_completion_length=4"] * (command in ("grpo", "ppo", "distill", "eval", "generate"))
        return flags

    return small


def status_of(arguments):
    try:
        return main(arguments)
    except SystemExit as end:  # of --help
        return end.code


def prepare_earlier_runs(page, tiny):
    """What a page's commands read, and none of them writes. The README's own run needs a launcher."""
    for folder in {"README.md": ["run"], "evaluation.md": ["clevr"], "runs.md": ["run", "clevr"]}.get(page.name, ()):
        flags = ["--model_name_or_path", "M", "--dataset_name=train.jsonl", f"--output_dir=outputs/{folder}"]
        assert main(["grpo", *tiny("grpo", flags)]) == 0
    if page.name == "trainers.md":  # a random model earns no rewards, so its rollouts are made up
        run = write_run(Path("outputs/grpo"), images=0, dataset_name="text.jsonl")
        run.joinpath("run.json").write_text(
            '{"format_version": 1, "dataset_name": "text.jsonl", "summary": {"sampling": {"eos_token_id": [151000]}}}'
        )
        data.write_jsonl(Path("text.jsonl"), [{"problem": f"Question {row}?", "solution": "3"} for row in range(5)])


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p not in (TUTORIAL, BENCHMARKS) and any(w[0] == "open-r1" for w in commands(p))],
    ids=lambda p: p.stem,
)
def test_a_pages_commands_run_in_order(page, tiny):
    prepare_earlier_runs(page, tiny)
    for program, *words in commands(page):
        if program == "open-r1" and words[0] != "launch":
            assert status_of([words[0], *tiny(words[0], words[1:])]) == 0, words
        elif program == "python" and words[0].startswith("examples/"):
            runpy.run_path(words[0])["main"](Path(words[1]))


def test_the_tutorial_ends_with_a_table_of_two_seeds(checkpoint, tmp_path, monkeypatch):
    """Only the model is replaced."""
    monkeypatch.chdir(tmp_path)
    page = Path("page.md")
    page.write_text(TUTORIAL.read_text().replace("HuggingFaceTB/SmolVLM-256M-Instruct", checkpoint()))
    Path("tutorial.yaml").write_text(*blocks(page, "yaml"))
    for program, *words in commands(page):
        assert program == "open-r1" and main(words) == 0, words
    assert data.read_jsonl("data/train.jsonl")[0].keys() == json.loads(*blocks(page, "json")).keys()
    assert re.search(r"\(2 seeds\) & [\d.]+\\% \$\\pm\$", table := Path("table.tex").read_text())
    assert (
        "not asked as" not in table and "Accuracy of the checkpoints" in Path("outputs/seed1/report.html").read_text()
    )


@pytest.mark.slow
@needs_deepspeed
@pytest.mark.parametrize(
    "words", [w for page in PAGES for w in commands(page) if w[:2] == ["open-r1", "launch"]], ids=lambda w: w[-1]
)
def test_the_launched_commands_run_on_two_processes(words, tiny):
    launcher = [*words[:2], "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    done = subprocess.run([*launcher, *tiny("grpo", words[3:])], env=environment_with(), capture_output=True, text=True)
    assert "Trained for 1 steps" in done.stdout, done.stderr[-5000:]


@pytest.fixture
def examples(checkpoint, reward_model, tmp_path, monkeypatch):
    """Runs the docs' Python, and gives the names that it defines."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.load_dataset", lambda *args, **options: data.dataset())
    data.picture((56, 56)).save("0.png")
    names = {}
    for code in (code for page in PAGES for code in blocks(page, "python")):
        code = code.replace("Qwen/Qwen2-VL-2B-Instruct", checkpoint()).replace("outputs/judge", reward_model())
        exec(code.replace("max_pixels=401408", "max_pixels=401408, max_steps=1, max_completion_length=4"), names)
    return names


def test_the_python_examples_run_and_each_function_serves_in_a_trainer(examples, checkpoint, tmp_path):
    assert Path("outputs/clevr/model.safetensors").exists()
    uses = {
        "later_tokens_count_more": "token_weight_func",
        "unsolved_rows": "next_rows_func",
        "last_screen": "history_func",
        "Guess": "environment",
    }
    code = "".join(code for page in PAGES for code in blocks(page, "python"))
    assert set(re.findall(r"^(?:def|class) (\w+)", code, re.M)) == {*uses, "brevity", "rotate"}
    options, flags = {keyword: examples[name] for name, keyword in uses.items()}, {"max_turns": 3, "max_steps": 2}
    flags |= {"max_turn_length": 2, "max_completion_length": 300}
    train(make_trainer(checkpoint(), run := tmp_path / "run", None, examples["brevity"], options, **flags))
    assert {record["rewards"]["brevity"] for record in rollouts(run)} == {1}
    assert "No. Try again." in [turn["text"] for turn in rollouts(run)[0]["turns"]]

    tool, picture = Tool(examples["rotate"], "pixels", "xy"), data.picture((84, 56))
    assert tool.schema["function"]["parameters"]["required"] == ["degrees"]
    assert examples["rotate"](90, ToolContext([picture], {}, None, "xy")).size == (56, 84)


def test_the_manual_stays_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in (data.ROOT / "docs").glob("*.md")) <= 25_000


@functools.cache
def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_named_files_exist(page):
    text = page.read_text(encoding="utf-8")
    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target.resolve())), (file, anchor)
    named = re.findall(r"\b(?:run_scripts|local_scripts|examples|src/open_r1|tests)/[\w/]+\.\w+", text)
    named += [f"benchmarks/{name}.py" for name in re.findall(r"-m benchmarks\.(\w+)", text)]
    assert [name for name in named if not (data.ROOT / name).exists()] == []


def test_every_flag_that_the_docs_or_a_message_name_exists(monkeypatch):
    known = set(OTHERS_FLAGS.split())
    original = argparse._ActionsContainer._add_action

    def noting(parser, action):
        known.update(name[2:] for name in action.option_strings)
        return original(parser, action)

    monkeypatch.setattr(argparse._ActionsContainer, "_add_action", noting)
    for command in COMMANDS:
        assert status_of([command, "--help"]) == 0
    advising = [
        data.ROOT / "src/open_r1" / name
        for name in ("report/findings.py", "plan/remedies.py", "config/memory_advice.py")
    ]
    for file in [*PAGES, *advising]:
        named = re.findall(r"(?<![\w-])--([a-z][\w-]*\w)(?![\w*-])", file.read_text(encoding="utf-8"))
        assert sorted(set(named) - known) == [], file.name
