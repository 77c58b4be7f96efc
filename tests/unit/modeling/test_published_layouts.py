"""What is particular to Qwen3.5's, Gemma's and GLM-V's checkpoints: templates, image sizes, adapters and refusals."""

import copy
import json
from unittest import mock

import peft
import pytest
from trl import chat_template_utils as templates

from open_r1.cli import main
from open_r1.modeling import adapters
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.loading import load_config
from open_r1.modeling.marks import decode_reply
from open_r1.modeling.observations import encode_trace
from open_r1.modeling.prompt import Group, all_token_ids
from open_r1.rewards import accuracy_reward, format_reward
from open_r1.sampling.sampler import Sampler
from open_r1.utils.errors import UsageError
from tests.support import data
from tests.support.encoding import encoder_for
from tests.support.published import PUBLISHED
from tests.support.training import make_trainer, rollouts, train
from tests.support.turns import Player

QUESTION = data.chat("So?", 0)


@pytest.mark.parametrize(
    ("family", "options", "opening"),
    [
        ("qwen3_5", {}, ""),
        ("qwen3_5", {"enable_thinking": True}, "<think>\n"),
        ("qwen3_5_moe", {}, "<think>\n"),
        ("qwen3_5_moe", {"enable_thinking": False}, ""),
        ("glm4v", {"enable_thinking": False}, ""),
    ],
)
def test_a_reply_opens_with_the_thinking_that_its_template_leaves_open(checkpoint, family, options, opening):
    usual = encoder_for(checkpoint(family))
    encoder = PromptEncoder(usual.processor, load_config(checkpoint(family)), chat_template_kwargs=options)
    assert encoder.opened_thinking(QUESTION) == opening and encoder.skips_thinking(QUESTION) == (not opening)


@pytest.mark.parametrize("thinks", [False, True])
def test_a_format_that_cannot_be_earned_is_named_and_eval_can_turn_thinking_on(checkpoint, tmp_path, capsys, thinks):
    given = [f"--model_name_or_path={checkpoint('qwen3_5')}", f"--dataset_name={data.write_r1v_file(tmp_path, [[]])}"]
    given += [f"--output_dir={tmp_path / 'out'}", "--max_completion_length=2", "--reward_funcs", "accuracy", "format"]
    given.append("--question_template={question} Use <think> and <answer> tags.")  # a preset would say <thinking>
    assert main(["eval", *given, *['--chat_template_kwargs={"enable_thinking": true}'] * thinks]) == 0
    assert ("closes <think> before the model can think" in capsys.readouterr().err) != thinks
    (prediction,) = data.read_jsonl(tmp_path / "out" / "predictions.jsonl")
    assert prediction["completion"].startswith("<think>") == thinks
    assert ("enable_thinking" in (tmp_path / "out" / "results.json").read_text()) == thinks


@pytest.mark.parametrize(
    ("family", "end"),
    [("qwen3_5", "<|im_end|>"), ("gemma3", "<end_of_turn>"), ("gemma4", "<turn|>"), ("glm4v", "<|user|>")],
)
def test_a_reply_ends_as_the_model_would_end_it(checkpoint, family, end):
    encoder = encoder_for(checkpoint(family))
    assert encoder.tokenizer.decode(encoder.encode_reply(QUESTION, "Yes.")) == f"Yes.{end}"


def test_gemma_4s_thinking_channel_is_thinking_to_the_rewards(checkpoint):
    tokenizer = encoder_for(checkpoint("gemma4")).tokenizer
    finished, unfinished = (
        decode_reply(tokenizer, tokenizer.encode(text, add_special_tokens=False))
        for text in ("<|channel>thought\nOr 4?<channel|><answer>3</answer><turn|>", "<|channel>thought\nIt is 3")
    )
    assert finished == "<think>\nOr 4?</think><answer>3</answer>"
    assert (
        accuracy_reward([finished, unfinished], solution=["3"] * 2) == format_reward([finished, unfinished]) == [1, 0]
    )


@pytest.mark.parametrize(
    ("family", "template", "written", "read"),
    [
        (
            "qwen3_5",
            "qwen3_5_think",
            "Hm.\n</think>\n\n<tool_call>\n<function=zoom>\n<parameter=bbox_2d>\n[0, 0, 500, 500]\n</parameter>\n"
            "</function>\n</tool_call><|im_end|>",
            "\n<|im_start|>user\n<tool_response>\n<|vision_start|><|image_pad|><|vision_end|>\n</tool_response>"
            "<|im_end|>\n<|im_start|>assistant\n<think>\n",
        ),
        (
            "gemma4",
            "gemma4_v5",
            "<|tool_call>call:zoom{bbox_2d:[0,0,500,500]}<tool_call|><|tool_response>",
            'response:zoom{value:<|"|><|"|>}<tool_response|><|image><|image|><image|>',
        ),
    ],
    ids=["qwen3_5", "gemma4"],
)
def test_tools_work_in_the_published_templates(checkpoint, family, template, written, read):
    template = getattr(templates, f"{template}_chat_template")
    player = Player(checkpoint(family), template=template, tools=["zoom"], tokens=900)
    (episode,) = player.interaction.begin(player.rows[:1], player.settings)
    episode.end_turn(player.tokenizer.encode(written, add_special_tokens=False))
    assert episode.observe() and episode.errors == 0 and player.shown(episode) == written + read
    assert episode.turns[1].images == [player.data[0]["images"][0].crop((0, 0, 42, 28))]


@pytest.mark.parametrize(
    ("family", "template"), [("glm4v", None), ("gemma3", None), ("gemma3", "gemma3"), ("gemma4", "gemma4_v2")]
)
def test_a_system_prompt_and_the_tools_reach_the_model_as_text(checkpoint, family, template):
    template = template and getattr(templates, f"{template}_chat_template")
    player = Player(checkpoint(family), template=template, tools=["zoom"])
    shown = player.encoder.shown(player.encoder.encode([{"role": "system", "content": "Be\nbrief."}, *QUESTION]))
    assert "Be\nbrief." in shown and "zoom" in shown and "'text'" not in shown


def test_gemma_4s_turns_think_after_a_result_and_are_trained_on_as_they_were_sampled(checkpoint):
    player = Player(checkpoint("gemma4"), template=templates.gemma4_v10_chat_template, tools=["zoom"], tokens=900)
    assert player.encoder.skips_thinking(QUESTION)
    player = Player(
        checkpoint("gemma4"),
        template=templates.gemma4_v10_chat_template,
        tools=["zoom"],
        tokens=900,
        pixels={"chat_template_kwargs": {"enable_thinking": True}},
    )
    (episode,) = player.interaction.begin(player.rows[:1], player.settings)
    call = '<|tool_call>call:zoom{bbox_2d:[0,0,500,500],label:<|"|>it<|"|>}<tool_call|><|tool_response>'
    for turn in (f"<|channel>thought\nHm.<channel|>{call}", "Or 4?<channel|><answer>3</answer><turn|>"):
        episode.end_turn(player.tokenizer.encode(turn, add_special_tokens=False))
        episode.observe()
    assert episode.errors == 0 and episode.turns[-1].text == "<think>\nOr 4?</think><answer>3</answer>"
    assert encode_trace(player.encoder, player.data[0]["prompt"], episode.turns) == episode.transcript


@pytest.mark.parametrize("field", ["thinking", "reasoning_content"])
def test_training_rewards_get_gemma_4s_thinking_whatever_its_tokenizer_calls_it(checkpoint, tmp_path, field):
    seen = []

    def reward(completions, **columns):
        seen.extend(format_reward(completions))
        return [0.0] * len(completions)

    trainer = make_trainer(checkpoint("gemma4"), tmp_path, rewards=reward)
    schema = copy.deepcopy(templates.gemma4_template)
    schema["fields"][field] = schema["fields"].pop("reasoning_content")
    trainer._tokenizer.response_template = schema
    ids = trainer._tokenizer.encode(
        "<|channel>thought\nHm<channel|><answer>3</answer><turn|>", add_special_tokens=False
    )
    with mock.patch.object(
        Sampler, "sample", lambda self, model, prompts, n, **_: [Group(p, [ids] * n) for p in prompts]
    ):
        train(trainer)
    assert set(seen) == {1}


def test_a_call_of_gemma_4_that_cannot_be_read_gets_an_error(checkpoint):
    player = Player(checkpoint("gemma4"), template=templates.gemma4_v5_chat_template, tools=["zoom"], tokens=900)
    (episode,) = player.replay(["<|tool_call>call:zoom{bbox_2d:[1,}<tool_call|>", "done"])
    assert episode.errors == 1 and "<|tool_response>response:" in (shown := player.shown(episode))
    assert "cannot be read" in shown


def test_gemma_4_reads_the_result_of_every_call_and_an_error_too(checkpoint):
    player = Player(checkpoint("gemma4"), template=templates.gemma4_v5_chat_template, tools=["zoom"], tokens=900)
    calls = "<|tool_call>call:fly{}<tool_call|><|tool_call>call:zoom{bbox_2d:[0,0,500,500]}<tool_call|>"
    (episode,) = player.replay([calls, "done"])
    shown = player.tokenizer.decode(all_token_ids(episode.transcript))
    assert shown.count("response:") == 2 and "error" in shown and "<|image>" in shown and episode.errors == 1


@pytest.mark.parametrize(
    ("family", "limits", "tokens"),
    [
        ("gemma4", {"max_pixels": 10**6}, 63),
        ("gemma4", {"min_pixels": 6000}, 266),
        ("gemma4", {"min_pixels": 3000, "max_pixels": 6000}, 130),
        ("glm4v", {"max_pixels": 28 * 28 * 12}, 12),
        ("glm4v", {"min_pixels": 28 * 28 * 300}, 300),
    ],
)
def test_pixel_limits_are_areas(checkpoint, family, limits, tokens):
    encoder = encoder_for(checkpoint(family), **limits)
    prompt = encoder.encode(data.chat("", 1), [data.picture((448, 336))])
    assert (prompt.token_ids == encoder.placeholder_ids[0]).sum() == tokens


@pytest.mark.parametrize(("family", "advice"), [("gemma3", "at least 1024"), ("gemma4", "areas 2520, 5040")])
def test_a_pixel_limit_that_gemma_cannot_keep_is_refused(checkpoint, family, advice):
    with pytest.raises(UsageError, match=advice):
        encoder_for(checkpoint(family), max_pixels=1000)


def adapted(trainer):
    return {name.rpartition(".")[2] for name, module in trainer.model.named_modules() if hasattr(module, "lora_A")}


def default_adapter():
    return {"peft_config": peft.LoraConfig(target_modules=adapters.DEFAULT_LORA_TARGETS)}


@pytest.mark.parametrize("family", PUBLISHED)
def test_the_default_adapter_is_in_every_layer_of_the_language_model_and_nowhere_else(checkpoint, tmp_path, family):
    trainer = make_trainer(checkpoint(family), tmp_path, trainer_options=default_adapter())
    names = [name for name, module in trainer.model.named_modules() if hasattr(module, "lora_A")]
    mixers = {name.split(".layers.")[1][0] for name in names if "attn" in name}
    assert all(".language_model." in name for name in names)
    assert len(mixers) == trainer.model.config.text_config.num_hidden_layers


def test_an_adapter_without_the_delta_nets_resumes_as_it_is(checkpoint, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("open_r1.runs.setup.default_lora_targets", lambda config: adapters.DEFAULT_LORA_TARGETS)
        flags = {"save_strategy": "steps", "save_steps": 1}
        train(make_trainer(checkpoint("qwen3_5"), tmp_path, trainer_options=default_adapter(), **flags))
    flags |= {"max_steps": 2, "resume_from_checkpoint": str(tmp_path / "checkpoint-1")}
    trainer = make_trainer(checkpoint("qwen3_5"), tmp_path, trainer_options=default_adapter(), **flags)
    trainer.train(resume_from_checkpoint=flags["resume_from_checkpoint"])
    assert "in_proj_qkv" not in adapted(trainer) and {record["step"] for record in rollouts(tmp_path)} == {1, 2}


def test_what_cannot_work_is_refused_by_name(checkpoint, tmp_path, capsys, no_weights_load):
    reentrant = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    with pytest.raises(UsageError, match=r"use_reentrant .* gemma4 reuse earlier ones' keys"):
        make_trainer(checkpoint("gemma4"), tmp_path, **reentrant)
    assert main(["plan", f"--model_name_or_path={checkpoint('qwen3_5')}", "--num_gpus=2", "--ulysses_size=2"]) == 2
    assert "--ulysses_size cannot be honoured: qwen3_5 has gated delta nets" in capsys.readouterr().err


def test_the_plan_counts_a_state_for_each_completion_and_keys_for_one_layer_in_three(checkpoint, capsys):
    def cache(**flags):
        given = [f"--model_name_or_path={checkpoint('qwen3_5')}", "--use_cpu", "--prompt_tokens=100", "--json"]
        assert main(["plan", *given, *(f"--{name}={value}" for name, value in flags.items())]) == 0
        return json.loads(capsys.readouterr().out)["phases"]["sampling"]["KV cache"] * 1e9

    one = {"per_device_train_batch_size": 1, "max_completion_length": 10}
    state, keys = 4 * 8 * 6 + 3 * (2 * 2 * 8 + 4 * 6), 32 * 2 * 2 * 8  # a page
    assert cache(num_generations=5, **one) - cache(num_generations=4, **one) == pytest.approx(
        4 * (3 * 2 * state + keys)
    )
