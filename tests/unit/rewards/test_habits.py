"""The tag that a model thinks in and the order of its boxes, from training to `eval`, `generate` and the card."""

import json
from dataclasses import replace

import pytest
from datasets import Dataset
from trl.chat_template_utils import qwen3_vl_chat_template

from open_r1.cli import main
from open_r1.modeling.habits import Habits
from open_r1.rewards import accuracy_reward, boxed_format_reward, format_reward
from open_r1.runs.saved_model import find_checkpoint
from open_r1.sampling.sampler import Sampler
from tests.support import data
from tests.support.training import make_trainer, rollouts
from tests.support.turns import Player, call

ONE_STEP = ["--num_generations=2", "--max_steps=1"]


@pytest.fixture
def replying(monkeypatch):
    """Makes every model write a given reply. The list that it returns gains each prompt's text."""

    def set_reply(model, reply):
        encoder, sample, prompts = find_checkpoint(model).encoder(), Sampler.sample, []
        tokens = encoder.encode_reply([], reply)

        def sampled(self, model, asked, *arguments, **options):
            prompts.extend(map(encoder.shown, asked))
            groups = sample(self, model, asked, *arguments, **options)
            return [replace(own, completions=[tokens] * len(own.completions), entropies=None) for own in groups]

        monkeypatch.setattr(Sampler, "sample", sampled)
        return prompts

    return set_reply


def saved_habits(folder):
    settings = json.loads((folder / "prompt_settings.json").read_text())
    return settings["think_tag"], settings["box_order"]


def test_the_tag_follows_the_family_and_its_chat_template():
    assert Habits.of_family("qwen3_vl", qwen3_vl_chat_template, False).think_tag == "thinking"
    opening = qwen3_vl_chat_template.replace(
        "assistant\\n' }}\n{%- endif %}", "assistant\\n<think>\\n' }}\n{%- endif %}"
    )
    assert Habits.of_family("qwen3_vl", opening, False).think_tag == "think"
    assert Habits.of_family("qwen2_5_vl", qwen3_vl_chat_template, False).think_tag == "think"


def test_rewards_read_thinking_as_they_read_think():
    replies = [
        "<thinking>4?</thinking><answer>3</answer>",
        "<think>.</thinking><answer>3</answer>",
        "<thinking>It is 3",
    ]
    assert format_reward(replies) == [1, 0, 0] and accuracy_reward(replies, ["3"] * 3) == [1, 1, 0]
    assert boxed_format_reward(["<thinking>.</thinking> \\boxed{3}"]) == [1]


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])  # the second with its thinking off
def test_a_model_that_does_not_write_think_is_asked_for_thinking(checkpoint, tmp_path, replying, generate, family):
    model, run = checkpoint(family), tmp_path / "run"
    prompts = replying(model, "<thinking>So.</thinking><answer>0</answer>")
    given = [f"--dataset_name={data.write_r1v_file(tmp_path / 'data', [[]])}", "--max_completion_length=50"]
    assert main(["grpo", f"--model_name_or_path={model}", *given, *ONE_STEP, f"--output_dir={run}"]) == 0
    assert rollouts(run)[0]["rewards"] == {"accuracy_reward": 1, "format_reward": 1}
    assert "<thinking> </thinking>" in (card := (run / "README.md").read_text()) and "<think> " not in card
    for number, scored in enumerate((model, run)):
        assert main(["eval", f"--model_name_or_path={scored}", *given, f"--output_dir={tmp_path / str(number)}"]) == 0
        assert data.read_jsonl(tmp_path / str(number) / "predictions.jsonl")[0]["asks_for_tags"]
        generate(scored, "--question=Q", "--max_completion_length=2")
    assert len(prompts) == 5 and all("Reason in <thinking> </thinking> tags" in prompt for prompt in prompts)


def test_thinking_that_is_turned_on_later_is_asked_for_in_think(checkpoint, tmp_path):
    given = [f"--dataset_name={data.write_r1v_file(tmp_path / 'data', [[]])}", *ONE_STEP, "--max_completion_length=2"]
    assert main(["grpo", *given, f"--model_name_or_path={checkpoint('qwen3_5')}", f"--output_dir={tmp_path}/off"]) == 0
    given += [f"--model_name_or_path={tmp_path}/off", '--chat_template_kwargs={"enable_thinking": true}']
    assert main(["grpo", *given, f"--output_dir={tmp_path}/on"]) == 0
    assert [saved_habits(tmp_path / name)[0] for name in ("off", "on")] == ["thinking", "think"]


def test_a_run_that_recorded_no_tag_is_resumed_and_asked_with_think(checkpoint, tmp_path, replying, generate):
    model, run = checkpoint("qwen3_vl"), tmp_path / "run"
    prompts = replying(model, "0")
    given = [f"--model_name_or_path={model}", f"--dataset_name={data.write_r1v_file(tmp_path / 'data', [[]])}"]
    given += [*ONE_STEP, "--max_completion_length=4", f"--output_dir={run}"]
    assert main(["grpo", *given, "--think_tag=think"]) == 0
    for file in run.rglob("prompt_settings.json"):
        text = file.read_text()  # the size stays, which a checkpoint lists
        file.write_text(text.replace('"think_tag"', '"older_one"').replace('"box_order"', '"older_two"'))
    generate(run, "--question=Q")
    assert main(["grpo", *given, "--resume_from_checkpoint=true", "--max_steps=2"]) == 0
    assert len(prompts) == 3 and all("Reason in <think> </think> tags" in prompt for prompt in prompts)
    assert saved_habits(run) == ("think", "xy")


def test_from_python_a_checkpoint_that_only_train_is_given_keeps_its_tag(checkpoint, tmp_path, replying):
    model, rows = checkpoint("qwen3_vl"), Dataset.from_list([{"problem": "Q"}] * 2)
    prompts = replying(model, "0")
    make_trainer(model, tmp_path, rows, think_tag="think", save_strategy="steps", save_steps=1).train()
    make_trainer(model, tmp_path, rows, max_steps=2).train(resume_from_checkpoint=True)
    assert len(prompts) == 4 and all("Reason in <think> </think> tags" in prompt for prompt in prompts)


@pytest.mark.parametrize(
    ("family", "row", "habits"),
    [
        ("qwen3_vl", {"solution": "3", "thinking": "Three."}, ("think", "xy")),
        ("qwen2_vl", {"completion": "<thinking>Three.</thinking><answer>3</answer>"}, ("thinking", "xy")),
        ("gemma3", {"solution": "3"}, ("think", "yx")),
        ("gemma3", {"solution": [10, 20, 30, 60]}, ("think", "xy")),
    ],
)
def test_a_cold_start_records_what_its_replies_teach(checkpoint, tmp_path, family, row, habits):
    rows = data.write_jsonl(tmp_path / "rows.jsonl", [{"problem": "Q"} | row])
    given = [f"--model_name_or_path={checkpoint(family)}", f"--dataset_name={rows}", "--max_steps=1"]
    assert main(["sft", *given, f"--output_dir={tmp_path / 'run'}"]) == 0
    assert saved_habits(tmp_path / "run") == habits


@pytest.mark.parametrize(
    ("reward", "question", "answer"),
    [
        ("iou_1000", "Where?", '[{"box_2d": [100, 500, 300, 900]}]'),
        ("iou_1000", "Where, as [x1, y1, x2, y2]?", "[500, 100, 900, 300]"),
        ("point_1000", "Where?", "[200, 700]"),
    ],
)
def test_gemmas_boxes_are_read_y_first_unless_the_prompt_says(
    checkpoint, tmp_path, replying, capsys, reward, question, answer
):
    replying(model := checkpoint("gemma3"), f"<answer>{answer}</answer>")
    data.picture((200, 100)).save(tmp_path / "0.png")
    row = {"image": "0.png", "problem": question, "solution": [100, 10, 180, 30]}
    given = [f"--model_name_or_path={model}", f"--dataset_name={data.write_jsonl(tmp_path / 'rows.jsonl', [row])}"]
    given += [f"--reward_funcs={reward}", "--max_completion_length=60"]
    assert main(["grpo", *given, *ONE_STEP, f"--output_dir={tmp_path / 'run'}"]) == 0
    assert rollouts(tmp_path / "run")[0]["rewards"] == {f"{reward}_reward": pytest.approx(1)}
    assert main(["eval", *given, f"--output_dir={tmp_path / 'eval'}"]) == 0 and "(1 of 1)" in capsys.readouterr().out
    assert main(["regrade", str(tmp_path / "eval")]) == 0 and "(1 of 1)" in capsys.readouterr().out


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_zoom_asks_gemma_for_y_first_and_reads_it_so(checkpoint, family):
    player = Player(checkpoint(family), tools=["zoom"], sizes=[[(1120, 560)]], tokens=9000)
    (episode,) = player.replay([call(bbox_2d=[500, 250, 1000, 500]), "done"])
    assert episode.turns[1].images == [player.data[0]["images"][0].crop((280, 280, 560, 560))]
    assert "[y1, x1, y2, x2]" in player.encoder.shown(episode.prompt)
