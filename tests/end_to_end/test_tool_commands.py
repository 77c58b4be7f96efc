"""From a run with tools to its scores, its report, its plan and a cold start, through the commands."""

import json
import shlex
import shutil
import sys

import pytest

from open_r1.cli import main
from open_r1.data.options import DataOptions
from open_r1.data.replies import EVERY_ANSWER
from open_r1.data.splits import Split
from open_r1.evaluation import answering
from open_r1.evaluation.answering import Answerer
from open_r1.modeling.prompt import all_token_ids, generated_mask
from open_r1.trainer import SFTConfig, SFTTrainer
from tests.support import data, plain, turns
from tests.support.checkpoints import load
from tests.support.training import metrics, rollouts, train
from tests.support.turns import call

TURNS = ["--tools=zoom", "--max_turns=3", "--max_turn_length=12", "--max_completion_length=400"]
ENVIRONMENT = "tests.support.turns:Pictures"


def crops_reward(turns, **columns):
    return [float(sum(len(turn["images"]) for turn in own)) for own in turns]


REWARD = f"{__name__}:crops_reward"


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return data.write_r1v_file(tmp_path_factory.mktemp("data"), data.ONE_IMAGE_EACH)


@pytest.fixture(scope="module")
def run(caller, rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    given = [f"--model_name_or_path={caller()}", f"--dataset_name={rows}", f"--output_dir={folder}", *TURNS]
    small = [
        "--max_steps=2",
        "--per_device_train_batch_size=4",
        "--num_generations=24",
        "--logging_steps=1",
        "--beta=0",
    ]
    assert main(["grpo", *given, *small, f"--reward_funcs={REWARD}", "--question_template=direct"]) == 0
    return folder


def evaluate(model, rows, folder, *flags):
    status = main(["eval", f"--model_name_or_path={model}", f"--dataset_name={rows}", f"--output_dir={folder}", *flags])
    return data.read_jsonl(folder / "predictions.jsonl") if status == 0 else status


def test_a_record_holds_every_token_and_says_which_the_model_wrote(run):
    records, tokenizer = rollouts(run), load(run)[1].tokenizer
    for record in records:
        written = [token for token, is_own in zip(record["completion_ids"], record["generated"], strict=True) if is_own]
        texts = [turn["text"] for turn in record["turns"] if turn["role"] == "assistant"]
        assert len(written) <= 12 * len(texts) <= 36 and record["completion"] == texts[-1]
        images = sum(len(turn["images"]) for turn in record["turns"])
        assert tokenizer.decode(record["completion_ids"]).count("<|vision_start|><|image_pad|>") == images
        assert record["rewards"]["crops_reward"] == images
    first = [record["turns"] for record in records if record["step"] == 1]
    assert metrics(run)[0]["tools/use_ratio"] == pytest.approx(sum(len(own) > 1 for own in first) / len(first))


def test_eval_uses_the_checkpoints_tools_on_any_path_and_batch_size(run, rows, tmp_path, capsys):
    sampled = ["--num_generations=3", "--reward_funcs", REWARD]
    first = evaluate(run, rows, tmp_path / "a", *sampled)
    assert first == evaluate(run, rows, tmp_path / "b", *sampled, "--batch_size=1", "--share_prompt=false")
    replies = [reply for prediction in first for reply in (prediction, *prediction["samples"])]
    files = [file for reply in replies for turn in reply["turns"] for file in turn["images"]]
    assert files and all((tmp_path / "a" / file).is_file() for file in files)
    assert "used a tool" in capsys.readouterr().out
    assert main(["regrade", str(tmp_path / "a"), "--reward_funcs", REWARD, f"--output_dir={tmp_path / 'c'}"]) == 0
    assert "0 verdicts changed" in capsys.readouterr().out and all((tmp_path / "c" / f).is_file() for f in files)

    assert not any("turns" in one for one in evaluate(run, rows, tmp_path / "d", "--tools=none"))
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / "d")]) == 0
    assert "tools is unset" in "".join(capsys.readouterr())


def test_an_interrupted_eval_keeps_its_turns(run, rows, tmp_path, monkeypatch):
    flags, replies, asked = ["--batch_size=2", "--num_generations=3"], Answerer.replies, []
    expected = evaluate(run, rows, tmp_path / "straight", *flags)

    def once_interrupted(self, model, batch):
        asked.append([row.example.place.row for row in batch])
        if len(asked) == 2:
            raise KeyboardInterrupt
        return replies(self, model, batch)

    monkeypatch.setattr(Answerer, "replies", once_interrupted)
    with pytest.raises(KeyboardInterrupt):
        evaluate(run, rows, tmp_path / "stopped", *flags)
    assert evaluate(run, rows, tmp_path / "stopped", *flags) == expected
    assert asked == [[0, 1], [2, 3], [1], [2, 3]]  # a sample of row 1 made a call that failed


TOOL = '''
import lookup_table

def zoom(bbox_2d: list[int]) -> str:
    """Look.

    Args:
        bbox_2d: Where.
    """
    return lookup_table.read()
'''


@pytest.mark.parametrize(
    ("before", "after", "is_kept"),
    [
        ("return 'old'", "return 'old'", True),
        ("return 'old'", "return 'newer'", False),
        ("return open(FILE).read()",) * 2 + (False,),
    ],
)
def test_a_mended_tool_is_asked_again(run, rows, tmp_path, monkeypatch, before, after, is_kept):
    """Whether its code has changed, or only what made it fail."""
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/tool.py").write_text(TOOL)
    monkeypatch.setattr(sys, "path", [*sys.path])
    flags, asked = [f"--tools={tmp_path}/tools/tool.py:zoom", "--batch_size=1", "--max_turns=2"], []

    def with_a_call(self, model, batch):
        asked.append(batch[0].example.place.row)
        if asked == [0, 1]:
            raise KeyboardInterrupt
        ((episode,),) = self.begin(batch)
        texts = call("zoom", bbox_2d=[0, 0, 9, 9]), "So."
        script = [
            [*self.tokenizer.encode(text, add_special_tokens=False), self.tokenizer.eos_token_id] for text in texts
        ]
        turns.replay([episode], [script])
        return [[answering._reply_of(episode)]]

    def with_table(code):
        (tmp_path / "tools/lookup_table.py").write_text(f"FILE = {str(tmp_path / 'table')!r}\ndef read(): {code}")
        try:
            return evaluate(run, rows, tmp_path / "out", *flags, "--max_turn_length=200")
        finally:
            del sys.modules["lookup_table"], sys.modules[f"reward file {tmp_path}/tools/tool.py"]

    monkeypatch.setattr(Answerer, "replies", with_a_call)
    with pytest.raises(KeyboardInterrupt):
        with_table(before)
    (tmp_path / "table").write_text("newer")
    results = [prediction["turns"][1]["text"] for prediction in with_table(after)]
    assert results == ["old" if is_kept else "newer"] * 4 and (asked.count(0) == 1) == is_kept


def test_a_checkpoint_does_not_choose_which_code_eval_runs(checkpoint, rows, tmp_path, capsys):
    model = shutil.copytree(checkpoint(), tmp_path / "model")
    (model / "prompt_settings.json").write_text(json.dumps({"environment": ENVIRONMENT, "max_turns": 2}))
    assert (
        evaluate(model, rows, tmp_path / "a") == 2 and f"--environment {ENVIRONMENT}. Pass" in capsys.readouterr().err
    )
    predictions = evaluate(model, rows, tmp_path / "a", f"--environment={ENVIRONMENT}", "--max_turn_length=4")
    assert max(len(prediction["turns"]) for prediction in predictions) == 3


def test_overwriting_a_run_removes_its_images_and_no_others(run, rows, caller, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    (folder / "rollouts" / "tool_images" / "mine.png").touch()
    given = [f"--model_name_or_path={caller()}", f"--dataset_name={rows}", f"--output_dir={folder}"]
    assert main(["grpo", *given, "--max_steps=1", "--max_completion_length=2", "--overwrite_output_dir"]) == 0
    assert [file.name for file in (folder / "rollouts" / "tool_images").iterdir()] == ["mine.png"]


def test_a_runs_rollouts_become_traces_to_train_on(run, caller, tmp_path, capsys):
    assert main(["sft-data", str(run), f"--output_dir={tmp_path / 'data'}", "--rewards=crops"]) == 0
    advice = shlex.split(capsys.readouterr().out.partition("train with: ")[2])
    assert "--assistant_only_loss" in advice and "zoom" in advice
    traces = [row["completion"] for row in data.read_jsonl(tmp_path / "data" / "train.jsonl")]
    assert all(any(part["type"] == "image" for turn in trace for part in turn["content"]) for trace in traces)
    given = [f"--model_name_or_path={caller()}", f"--output_dir={tmp_path / 'sft'}", "--max_steps=1"]
    assert main([*advice[1:], *given]) == 0 and "Skipping" not in capsys.readouterr().err
    assert json.loads((tmp_path / "sft" / "prompt_settings.json").read_text())["tools"] == ["zoom"]


CALL = call(bbox_2d=[0, 0, 500, 500])
DONE = {"role": "assistant", "content": "Two."}
FUNCTION = {"name": "zoom", "arguments": {"bbox_2d": [0, 0, 500, 500], "label": None}}
LAYOUTS = {
    "completion": {
        "problem": "Row 0",
        "image": "whole.png",
        "completion": [
            {"role": "assistant", "content": CALL},
            {"role": "tool", "content": [{"type": "image", "image": "crop.png"}]},
            {"role": "assistant", "content": "Two."},
        ],
    },
    "OpenAI": {
        "images": ["whole.png", "crop.png"],
        "messages": [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Row 0"}]},
            {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": FUNCTION}]},
            {"role": "tool", "content": [{"type": "image"}]},
            {"role": "assistant", "content": "Two."},
        ],
    },
    "LLaMA-Factory": {
        "images": ["whole.png", "crop.png"],
        "conversations": [
            {"from": "human", "value": "<image>Row 0"},
            {"from": "function_call", "value": CALL.splitlines()[1]},
            {"from": "observation", "value": "<image>"},
            {"from": "gpt", "value": "Two."},
        ],
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sft_trains_on_every_reply_as_grpo_would_have_sampled_it(checkpoint, tmp_path, layout):
    player = turns.Player(checkpoint(), tools=["zoom"], tokens=900)
    (episode,) = player.replay([CALL, "Two."])
    episode.row.images[0].save(tmp_path / "whole.png")
    episode.turns[1].images[0].save(tmp_path / "crop.png")
    options = DataOptions(data.write_jsonl(tmp_path / "train.jsonl", [LAYOUTS[layout]]), question_template="{question}")
    examples = options.examples(Split(), needs_solution=False, replies=EVERY_ANSWER)
    flags = {"assistant_only_loss": True, "tools": ["zoom"], "max_steps": 1, "max_grad_norm": 0.0, "max_length": 2000}
    (gradients,) = train(SFTTrainer(checkpoint(), SFTConfig(str(tmp_path / "run"), **flags), examples))

    model, processor = load(checkpoint())
    whole = all_token_ids(episode.transcript), generated_mask(episode.transcript), episode.turns[1].images
    (-turns.trajectory_log_probs(model, processor, player.data[0], *whole, episode.prompt.token_ids).mean()).backward()
    plain.assert_same_gradients(gradients, plain.gradients(model))


@pytest.mark.parametrize(
    ("later", "reason"),
    [
        ([{"role": "tool", "content": "<image><image>"}, DONE], "places for 2 image(s)"),
        ([{"role": "tool", "content": [{"type": "image", "image": "gone.png"}]}, DONE], "gone.png does not exist"),
        ([{"role": "tool", "content": "3"}], "start and end with a reply"),
        ([{"role": "tool", "content": "3"}, {"role": "assistant", "content": " "}], "is empty"),
        (
            [{"role": "tool", "content": "3"}, {"role": "assistant", "tool_calls": [{"name": 1, "arguments": "{"}]}],
            "needs a name",
        ),
        ([{"role": "tool", "content": "\ud83d"}, DONE], "half of a character"),
        (["3", DONE], "each have a role"),
    ],
)
def test_check_names_what_is_wrong_with_a_trace(tmp_path, capsys, later, reason):
    for name in ("whole.png", "crop.png"):
        data.picture((56, 56)).save(tmp_path / name)
    good = LAYOUTS["completion"]
    rows = data.write_jsonl(tmp_path / "train.jsonl", [good, good | {"completion": [good["completion"][0], *later]}])
    assert main(["check", f"--dataset_name={rows}", "--trainer=sft", "--assistant_only_loss", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["rows"] == 1 and reason in report["problems"][0]["reason"]


def test_the_plan_counts_the_tools_descriptions_and_images(caller, rows, capsys):
    def planned(*flags):
        given = [f"--model_name_or_path={caller()}", f"--dataset_name={rows}", "--max_completion_length=4000"]
        assert main(["plan", *given, "--max_pixels=313600", "--max_tokens_per_pass=99999", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    single, few, many = planned(), planned("--tools=zoom", "--max_turns=2"), planned("--tools=zoom")
    assert few["prompt_tokens"] > single["prompt_tokens"] + 200 and many["peak_gb"] > few["peak_gb"] > single["peak_gb"]
