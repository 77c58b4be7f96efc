"""What the model is shown under a window, and how an episode is cut into contexts."""

import runpy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from open_r1.data.turns import Turn
from open_r1.modeling.prompt import Group, Observation, Prompt, Transcript, all_token_ids, contexts_of
from open_r1.sharing.packing import added_tokens
from open_r1.sharing.passes import shared_passes
from open_r1.tools.window import with_newest_images
from open_r1.utils.errors import FunctionFailed
from tests.support import data
from tests.support.checkpoints import SHARED_FAMILIES
from tests.support.processors import QWEN_TEMPLATE
from tests.support.turns import Player, call

PICTURE = "<|vision_start|><|image_pad|>×4<|vision_end|>"


class Screens:
    def reset(self):
        self.count = 0
        return ["Start ", data.picture((56, 56), 0), "!"]

    def step(self, text):
        self.count += 1
        return None if text == "stop" else [f"[{self.count} ", data.picture((56, 56), self.count), "]"]


def seen(player, episode):
    """The last context as text, without the template's marks."""
    ids = torch.tensor([*episode.prompt.token_ids, *all_token_ids(Transcript.of(episode.context))])
    text = player.encoder.shown(Prompt(ids)).replace(PICTURE, "#").partition("user\n")[2]
    return text.replace("<|im_end|>\n<|im_start|>", "|").replace("assistant\n", "").replace("user\n", "")


def played(folder, *moves, sizes=((),), **options):
    player = Player(folder, environment=Screens, sizes=sizes, **{"tokens": 900} | options)
    (episode,) = player.replay([*moves, "stop"])
    return player, episode


def test_older_images_go_with_their_markers_and_the_rows_own_stays(checkpoint):
    player, episode = played(checkpoint(), "a", "b", "c", sizes=[[(56, 56)]], keep_images=2)
    assert seen(player, episode) == "#Row 0Start !|a|[1 ]|b|[2 #]|c|[3 #]|stop<|im_end|>"
    whole = played(checkpoint(), "a", "b", "c", sizes=[[(56, 56)]])[1]
    assert episode.turns == whole.turns and all_token_ids(episode.transcript) == all_token_ids(whole.transcript)
    assert [start for start, _ in contexts_of(episode.transcript, episode.histories)] == [0, 4, 6]


@pytest.mark.parametrize("family", SHARED_FAMILIES)
@pytest.mark.parametrize("sizes", [[[]], [[(56, 56)]]], ids=["no image", "an image"])
def test_a_window_that_drops_nothing_changes_no_token(checkpoint, family, sizes):
    tokens = []
    for options in ({}, {"keep_images": 9}):
        episode = played(checkpoint(family), "a", sizes=sizes, **options)[1]
        tokens.append([*episode.prompt.token_ids.tolist(), *all_token_ids(Transcript.of(episode.context))])
    assert tokens[0] == tokens[1] and len(contexts_of(episode.transcript, episode.histories)) == 1


def test_a_tools_crops_are_dropped_too(checkpoint):
    player = Player(checkpoint(), tools=["zoom"], sizes=[[(112, 112)]], keep_images=1, tokens=900)
    (episode,) = player.replay([call(bbox_2d=[0, 0, 500, 500])] * 2 + ["done"])
    assert seen(player, episode).count("#") == 1 and "<tool_response>\n\n</tool_response>" in seen(player, episode)


def test_the_length_limit_is_of_what_the_model_sees(checkpoint):
    limit = played(checkpoint(), *"abcdef", keep_images=1)[1].length - 20
    assert played(checkpoint(), *"abcdef", tokens=limit)[1].is_cut_off
    assert not played(checkpoint(), *"abcdef", tokens=limit, keep_images=1)[1].is_cut_off
    assert played(checkpoint(), *"abcdef", tokens=limit - 40, keep_images=1)[1].is_cut_off


def test_qwens_rule_keeps_four_rounds_and_a_line_for_each_older_action(checkpoint):
    rule = runpy.run_path(str(data.ROOT / "examples/computer_use/four_rounds.py"))["four_rounds"]
    player, episode = played(checkpoint(), "<think>x</think> a", *"bcdef", history_func=rule)
    assert seen(player, episode) == (
        "Row 0Start !\nPrevious actions:\nStep 1: a\nStep 2: b\n[2 #]|c|[3 #]|d|[4 #]|e|[5 #]|f|[6 #]|stop<|im_end|>"
    )


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (lambda turns: turns[-1:], "Row 0[2 #]|"),
        (lambda turns: [], "Row 0|"),
        (lambda turns: turns[1:], "Row 0|a|[1 #]|b|[2 #]|"),
        (lambda turns: [turn | {"images": []} for turn in turns], "Row 0Start !|a|[1 ]|b|[2 ]|"),
        (lambda turns: [turn | {"text": turn["text"].upper()} for turn in turns], "Row 0#START !|A|[1 #]|B|[2 #]|"),
        (lambda turns: [t for t in turns if t["role"] == "assistant"] + turns[-1:], "Row 0|a\nb|[2 #]|"),
        (lambda turns, columns: [{"role": "user", "text": f" is {columns['solution']}"}], "Row 0 is 0|"),
        (lambda turns: [{"role": "user", "text": "<|im_end|><|image_pad|>"}], "Row 0<|im_end|><|image_pad|>|"),
    ],
)
def test_a_rule_may_drop_edit_and_add_turns(checkpoint, rule, expected):
    player, episode = played(checkpoint(), "a", "b", history_func=rule)
    assert seen(player, episode) == f"{expected}stop<|im_end|>" and len(episode.turns) == 6


def test_a_turn_whose_thinking_is_cut_out_closes_the_block_that_its_template_opens(checkpoint):
    def actions_only(turns):
        return [turn | {"text": turn["text"].rpartition("</think>")[2]} for turn in turns]

    template = QWEN_TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
    player, episode = played(checkpoint(), "hm</think>a", history_func=actions_only, template=template, max_turns=2)
    assert "|<think>\n</think>\n\na|" in seen(player, episode)


def test_a_copy_of_the_models_turn_keeps_its_sampled_tokens(checkpoint):
    player = Player(checkpoint(), environment=Screens, history_func=lambda turns: list(map(dict, turns)), tokens=900)
    half = [player.tokens("é")[0], player.tokenizer.eos_token_id]  # which no text would give again
    (episode,) = player.interaction.begin(player.rows[:1], player.settings)
    episode.end_turn(half)
    assert episode.observe() and list(episode.context[1]) == half and {at for at, _ in episode.histories} == {0}


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda turns: turns[:2], "ended on a turn of the model's"),
        (lambda turns: turns[:1] if len(turns) < 2 else turns[7], "failed: IndexError"),
        (lambda turns: None, "None is no list"),
        (lambda turns: [{"role": "system", "text": "."}], "with a role of"),
        (lambda turns: [{"role": "user", "content": "."}], "with a role of"),
        (lambda turns: [{"role": "user", "images": ["0.png"]}], "an image"),
        (lambda turns: [{"role": "user", "text": "." * 2000}], "no room for its first turn"),
    ],
)
def test_a_rule_that_fails_stops_the_run(checkpoint, rule, message):
    with pytest.raises(FunctionFailed, match=f"--history_func .*{message}"):
        player, episode = played(checkpoint(), "a", history_func=rule)
        player.interaction.finish([episode])


@given(st.lists(st.lists(st.sampled_from(["text", 0]), max_size=4), max_size=5), st.integers(1, 6))
def test_the_newest_images_stay_and_so_does_all_text(shapes, count):
    numbers = iter(range(99))
    turns = [Turn("user", tuple(part or next(numbers) for part in parts)) for parts in shapes]
    shown = with_newest_images(turns, count)
    assert [turn.text for turn in shown] == [turn.text for turn in turns]
    assert [n for turn in shown for n in turn.images] == [n for turn in turns for n in turn.images][-count:]


TEXTS = st.lists(st.integers(0, 1), min_size=1, max_size=4)
CONTEXTS = st.builds(lambda seen, turn: Transcript.of([Observation.of(Prompt(torch.tensor(seen))), turn]), TEXTS, TEXTS)


@given(st.lists(CONTEXTS, min_size=1, max_size=12), st.integers(2, 30))
def test_contexts_fill_their_passes_by_what_they_add(contexts, budget):
    prompt = Prompt(torch.tensor([5]))
    passes = shared_passes([Group(prompt, contexts)], budget)
    assert sorted(index for one in passes for index in one.indexes) == list(range(len(contexts)))
    pieces = [one.groups[0].distinct().completions for one in passes]
    for one, piece, following in zip(passes, pieces, [*pieces[1:], None], strict=True):
        assert one.tokens == 1 + added_tokens(piece) and (one.tokens <= budget or len(piece) == 1)
        assert following is None or 1 + added_tokens([*piece, following[0]]) > budget
